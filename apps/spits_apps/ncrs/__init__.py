"""The non-hyperbolic common-reflection-surface stack of a 2D prestack seismic line."""
