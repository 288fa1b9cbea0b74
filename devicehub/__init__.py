"""Turns a small plugin into a complete PyTorch device. Importing this does not import torch."""
