"""Imports TFDS, which hides the usual reason that it cannot be imported behind a missing name."""

try:
    import tensorflow_metadata.proto.v0.schema_pb2  # noqa: F401
except Exception as error:
    # Protobuf raises a type of its own for generated code that is newer than itself.
    raise ImportError(
        f"TFDS needs tensorflow-metadata, which cannot be imported: {error} "
        "Run: pip install 'tensorflow-metadata<1.18'"
    ) from error

import tensorflow_datasets as tfds

__all__ = ["tfds"]
