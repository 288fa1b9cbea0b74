"""Reports a call that crashes its process or never returns."""
