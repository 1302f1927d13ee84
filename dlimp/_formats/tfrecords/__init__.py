"""dlimp's own format: one `tf.train.Example` for each episode, with flat keys."""
