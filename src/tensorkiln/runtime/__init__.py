"""The C runtime that every library carries, and the Python loader."""
