"""File-backed leaves, the store, and readers of other formats."""
