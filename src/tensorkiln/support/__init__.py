"""Plumbing: files, locks, limits and processes. It uses only the standard library, since `load` needs it."""
