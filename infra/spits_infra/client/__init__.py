"""The client side of a cloud run: submitting it, monitoring it and downloading its results."""
