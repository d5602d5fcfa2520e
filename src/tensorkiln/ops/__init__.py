"""Each operator once: a shape rule, a NumPy meaning, and an algorithm or a composition."""
