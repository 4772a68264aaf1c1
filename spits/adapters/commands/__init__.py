"""`spits exec`: runs a command for each item of a list."""
