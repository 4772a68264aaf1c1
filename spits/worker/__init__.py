"""The Worker: one host's supervisor, and the slot processes that run the tasks."""
