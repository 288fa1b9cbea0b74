"""What became of each case, and the report of a run."""
