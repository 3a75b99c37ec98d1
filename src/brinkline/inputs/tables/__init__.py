"""Tables: CSV files and data frames to rows of numbers, and the options that name columns."""
