"""Choosing remedies for masked gradients, and checking that they held."""
