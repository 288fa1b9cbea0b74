"""A probe is an experiment on a call, for a fault that no single result shows."""
