"""Recipes that train a model, and the folder that stores it."""
