"""`spits estimate`: forecasts a job's cost and time without launching instances."""
