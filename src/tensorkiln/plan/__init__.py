"""The steps of a run, the arena and the weight pool."""
