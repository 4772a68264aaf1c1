"""Implementations of `Provider`, `MetricsSource` and `StateStore`."""
