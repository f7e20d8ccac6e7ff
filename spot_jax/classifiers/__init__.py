"""Classifiers of real seen rows and kept candidates, and their calibration."""
