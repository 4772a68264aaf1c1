"""The discrete-event engine, compiled by Numba. It does no I/O and reads no system clock."""
