"""Formulas that are written once, for NumPy, JAX and TensorFlow values. None is imported here."""
