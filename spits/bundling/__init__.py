"""How a job's code, state and inputs reach the processes that run it."""
