"""Which nodes share a kernel, and which groups share their code."""
