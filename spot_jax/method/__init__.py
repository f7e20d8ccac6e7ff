"""The algorithm, its episodes, its validation and its two recipes. Nothing here touches a file."""
