"""Fitted scikit-learn classifiers: as the judge, as torch twins, and as plain arrays."""
