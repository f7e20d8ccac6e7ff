"""Trained models: storage, prediction, added classes and side information."""
