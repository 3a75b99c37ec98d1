"""Models that are stored in files or on hubs."""
