"""The files that a job's own code writes: flushing them, and delivering them from other hosts."""
