"""Defences as ordinary modules."""
