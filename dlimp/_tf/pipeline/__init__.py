"""Stages from one plain `tf.data.Dataset` to another, which `DLataset` delegates to."""
