"""Starts, resumes and controls a run whose Job Manager is on this machine."""
