"""The tf.data service: its servers, and the pipelines that are sent to them."""
