"""Attacks that only ask the model, within a budget of queries for each row."""
