"""Spending the gradient budget where a break is within reach."""
