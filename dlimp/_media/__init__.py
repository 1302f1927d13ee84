"""Images and video, with Pillow and PyAV. No TensorFlow."""
