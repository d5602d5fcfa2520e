"""Chooses a kernel for each fused group: its family, and its config."""
