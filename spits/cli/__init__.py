"""The `spits` command."""
