"""Decoding, resampling and colour: the native op, its TensorFlow twin, and their callers."""
