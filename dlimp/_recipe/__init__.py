"""The steps from recorded frames to a model and back. It loads without TensorFlow."""
