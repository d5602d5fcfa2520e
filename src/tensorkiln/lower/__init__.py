"""Fused groups to scheduled kernels."""
