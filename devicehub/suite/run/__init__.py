"""How it is tested: cases, grouped into jobs, in a pool of worker processes."""
