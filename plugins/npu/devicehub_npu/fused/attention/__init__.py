"""Attention for training and for inference, and the caches that it reads."""
