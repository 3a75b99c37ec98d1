"""Models that may decline to answer."""
