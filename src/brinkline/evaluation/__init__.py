"""Spending the budget, and storing what it found."""
