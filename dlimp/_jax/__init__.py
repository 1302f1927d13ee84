"""Batches on JAX devices: which rows a process loads, their copying, and their augmentation."""
