"""Attacking a model that gives no gradients."""
