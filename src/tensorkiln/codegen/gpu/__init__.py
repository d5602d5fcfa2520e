"""The kernels and the tables of a library for a GPU."""
