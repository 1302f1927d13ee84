"""Decoding, resampling and colour: the native op, its TensorFlow fallback, and their callers."""
