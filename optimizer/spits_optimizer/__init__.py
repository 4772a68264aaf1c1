"""Chooses and manages the instances of a fleet, to maximize work per dollar."""
