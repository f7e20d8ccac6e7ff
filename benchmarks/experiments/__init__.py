"""The experiments of `accuracy.py`, one in each module."""
