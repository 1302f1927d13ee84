"""Helpers for writing records, resizing images and mapping over an axis."""

import os
from typing import Any

import tensorflow as tf

from dlimp._tf.images.resize import resize_depth_image, resize_image
from dlimp._tf.vectorize import parallel_vmap, vmap

__all__ = [
    "parallel_vmap",
    "read_resize_encode_image",
    "resize_depth_image",
    "resize_image",
    "tensor_feature",
    "vmap",
]


def tensor_feature(value: Any) -> tf.train.Feature:
    """A feature that holds `value` as a serialized tensor, as `from_tfrecords` reads it."""
    serialized = tf.io.serialize_tensor(value).numpy()
    return tf.train.Feature(bytes_list=tf.train.BytesList(value=[serialized]))


def read_resize_encode_image(path: Any, size: Any) -> tf.Tensor:
    """Reads a JPEG file, resizes it to (height, width), and encodes it again at quality 95."""
    contents = tf.io.read_file(os.fspath(path) if isinstance(path, os.PathLike) else path)
    return tf.io.encode_jpeg(resize_image(tf.io.decode_jpeg(contents), size), quality=95)
