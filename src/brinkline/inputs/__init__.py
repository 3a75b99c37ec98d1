"""Users' models and data, checked and turned into core types."""
