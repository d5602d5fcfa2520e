"""The kernel families for CPUs: vectors, register tiles and caches."""
