"""Readers for a scenario's input files, which accept the common export formats."""
