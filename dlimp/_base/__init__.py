"""What every layer shares: keys, schemas, episodes, sources and files. No TensorFlow."""
