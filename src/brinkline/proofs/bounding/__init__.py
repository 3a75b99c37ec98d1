"""Ranges and margins over many rows, by intervals and CROWN."""
