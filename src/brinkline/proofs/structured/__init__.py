"""Exact answers from the structure of linear models and tree ensembles, a row at a time."""
