"""Episodes to files. Nothing here imports TensorFlow for a local path, so workers start quickly."""
