"""The dearer methods, on one row at a time: slopes, cuts and branching."""
