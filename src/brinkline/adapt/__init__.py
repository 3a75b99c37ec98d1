"""Diagnosing masked gradients, and the remedies."""
