"""RLDS: TFDS datasets of episodes with `steps`."""
