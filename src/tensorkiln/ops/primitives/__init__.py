"""The operators that have a shape rule, a NumPy meaning and an algorithm of their own."""
