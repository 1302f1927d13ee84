"""Looking at a stored dataset: what it holds, whether it is sound, and pictures of it."""
