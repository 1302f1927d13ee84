"""From a dataset to the training loop."""
