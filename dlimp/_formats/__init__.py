"""Stored episodes to plain `tf.data.Dataset`s of trajectories."""
