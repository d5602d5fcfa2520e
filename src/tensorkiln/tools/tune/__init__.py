"""The tuner: measures other candidates for a model's kernels, and records those that are faster."""
