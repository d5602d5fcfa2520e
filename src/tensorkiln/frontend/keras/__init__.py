"""Keras files and SavedModels, which TensorFlow converts to TFLite."""
