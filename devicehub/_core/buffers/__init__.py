"""Devices whose memory is typed, immutable buffers, and whose work is all compiled graphs."""
