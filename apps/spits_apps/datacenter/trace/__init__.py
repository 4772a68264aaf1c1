"""Converts the tables of Google's trace, as downloaded, into a workload."""
