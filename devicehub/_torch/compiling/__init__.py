"""``torch.compile`` on a plugin device."""
