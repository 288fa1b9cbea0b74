"""Checks every process of a distributed program, and joins their reports.

The processes never talk to each other on parity's behalf. Each writes what it sent and received to
a file, and the command compares those files when all have ended.
"""
