"""Runs a whole program on the device and on a baseline, and compares the two runs."""
