"""Other algorithms for some primitives, with less work or more parallelism than their definitions have."""
