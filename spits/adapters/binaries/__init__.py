"""PY-PITS job binaries."""
