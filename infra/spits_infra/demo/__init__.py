"""`spits demo`: a job on a simulated spot fleet of local Workers."""
