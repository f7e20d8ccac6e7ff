"""Selection from side information: unlabelled rows, outside candidates and a few examples."""
