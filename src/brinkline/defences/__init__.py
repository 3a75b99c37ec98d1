"""Defences as ordinary modules."""

from brinkline.defences.bit_depth import BitDepth

__all__ = [
    "BitDepth",
]
