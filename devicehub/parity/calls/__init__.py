"""One call: where it came from, its snapshot, and its check against the CPU."""
