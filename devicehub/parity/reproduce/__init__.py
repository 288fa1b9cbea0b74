"""Turns a wrong call into a short script that shows the fault."""
