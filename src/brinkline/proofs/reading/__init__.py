"""From a user's model to its graph."""
