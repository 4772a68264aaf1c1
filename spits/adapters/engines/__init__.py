"""Dask and Ray as engines that run a job's tasks."""
