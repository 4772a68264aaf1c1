"""The optimizer as a local web service."""
