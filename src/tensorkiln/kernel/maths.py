"""Elementary functions, built from the primitive operations."""
