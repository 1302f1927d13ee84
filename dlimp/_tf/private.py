"""What TensorFlow offers only privately, apart from the insides of tf.data's stages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.eager import context
from tensorflow.python.lib.io._pywrap_file_io import BufferedInputStream
from tensorflow.python.ops import control_flow_util, gen_dataset_ops

__all__ = [
    "Resumable",
    "TensorProto",
    "as_array",
    "can_call_python",
    "read_range",
    "restore",
    "state_of",
    "taker",
]


class Resumable(tf.data.NumpyIterator):
    """Gives plain names to the hooks by which `tf.train.Checkpoint` saves an iterator."""

    _iterator: Any

    def _saved(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restored(self, tensors: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return self._saved()

    def _restore_from_tensors(self, restored_tensors: Mapping[str, Any]) -> Any:
        return self._restored(restored_tensors)


def state_of(iterator: tf.data.Iterator) -> dict[str, Any]:
    return dict(iterator._serialize_to_tensors())


def restore(iterator: tf.data.Iterator, tensors: Mapping[str, Any]) -> Any:
    return iterator._restore_from_tensors(tensors)


def taker(iterator: tf.data.Iterator) -> Callable[[], Any]:
    """`iterator.__next__`. For nested dicts of tensors, it takes a third of the time."""
    if (pack := _packer(iterator.element_spec)) is None:
        return iterator.__next__
    dtypes = [dtype.as_datatype_enum for dtype in iterator._flat_output_types]
    shapes = [None if s.rank is None else s.as_list() for s in iterator._flat_output_shapes]

    def take() -> Any:
        if not tf.executing_eagerly():
            return next(iterator)
        try:
            with context.execution_mode(context.SYNC):
                leaves = gen_dataset_ops.iterator_get_next(
                    iterator._iterator_resource, dtypes, shapes
                )
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        return pack(iter(leaves))

    return take


def _packer(spec: Any) -> Callable[[Iterator[tf.Tensor]], Any] | None:
    """What `pack_sequence_as` does, without checking the structure anew for each element."""
    if type(spec) is not dict:
        return next if type(spec) is tf.TensorSpec else None
    parts: Any = {key: _packer(spec[key]) for key in sorted(spec)}
    if None in parts.values():
        return None
    return lambda leaves: spec | {key: pack(leaves) for key, pack in parts.items()}


def as_array(tensor: tf.Tensor) -> Any:
    """As `numpy()`, but sharing the tensor's memory."""
    return tensor._numpy()


def can_call_python() -> bool:
    """False while a graph is traced for XLA, or for `tf.vectorized_map`."""
    is_compiled = control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
    return not is_compiled and "loop_body" not in tf.get_current_name_scope()


def read_range(path: str, offset: int, length: int) -> bytes:
    # What GFile wraps. GFile itself would read 512 kB for an image of any size.
    stream = BufferedInputStream(path, length)
    stream.seek(offset)
    return bytes(stream.read(length))
