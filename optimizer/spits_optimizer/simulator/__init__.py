"""A spot market simulator that runs the production policies and reconciler."""
