"""Loading of rows and class vectors, and their partition into splits and episodes."""
