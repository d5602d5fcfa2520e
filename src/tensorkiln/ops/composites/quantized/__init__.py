"""Operators on quantised tensors that round as TensorFlow Lite's reference kernels do, mostly in fixed point."""
