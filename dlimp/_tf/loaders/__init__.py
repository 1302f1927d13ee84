"""Sources, prepared images and tables as plain tf.data datasets."""
