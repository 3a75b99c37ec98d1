"""Working through the rows: in parts, from a journal, in several processes."""
