"""Types, metrics and linear algebra that every stage shares."""
