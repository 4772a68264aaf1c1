"""Code that the datacenter and grid simulators share."""
