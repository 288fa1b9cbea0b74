"""Mixtures of experts: choosing them, moving tokens to them, and their products."""
