"""TensorFlow Lite models to a graph."""
