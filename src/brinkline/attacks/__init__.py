"""One file per method. `table` lists them by name."""
