"""C source from kernels and plans."""
