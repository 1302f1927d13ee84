"""Every use of TensorFlow's private API."""
