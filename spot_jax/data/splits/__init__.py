"""Partitions of classes and rows: class splits, held-out rows and episodes."""
