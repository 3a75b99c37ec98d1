"""Proofs that no attack exists: the lower end of the bracket."""
