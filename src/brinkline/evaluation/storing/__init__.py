"""A result's folder, and the record of what was run."""
