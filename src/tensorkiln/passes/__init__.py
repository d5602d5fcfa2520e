"""Graph-to-graph optimisation, and fusion."""
