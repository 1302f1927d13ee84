"""Looks back along a pipeline. It reads the private parts of tf.data's stages."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

_ORIGIN, _CHOICES, _RECIPE = "_dlimp_origin", "_dlimp_choices", "_dlimp_recipe"
# The stages that dlimp has been tested with. Whatever depends on a stage's insides refuses others.
_KNOWN = {"AssertCardinality", "Batch", "Cache", "Concatenate", "DenseToRagged", "Filter"}
_KNOWN |= {"DenseToSparseBatch", "DirectedInterleave", "FlatMap", "GroupByWindow", "IgnoreErrors"}
_KNOWN |= {"Interleave", "Map", "Options", "PaddedBatch", "Prefetch", "Random", "Range", "Rebatch"}
_KNOWN |= {"Repeat", "Restructured", "Scan", "Shard", "Shuffle", "Skip", "Take", "TakeWhile"}
_KNOWN |= {"Tensor", "TensorSlice", "TextLineDatasetV2", "TFRecordDatasetV2", "Unbatch", "Unique"}
_KNOWN |= {"Window", "Zip"}


@dataclass(frozen=True, eq=False)
class Origin:
    """What a loader knows of the dataset that it returned. Walks look no further back."""

    # Tells this data, in this order, from any other. A function, since it may read files.
    identity: Callable[[], Any]
    # False if another process would draw another order or `_seed`.
    is_seeded: bool = True
    is_shuffled: bool = False
    # Whether each pass over it differs from the last.
    varies: bool = False
    # The files that its references point into, by their ids.
    shards: Mapping[str, Any] = field(default_factory=dict)
    # For the frames of tables, what can make them anew at another position.
    frames: Any = None
    # The loader's `shard=`.
    shard: tuple[int, int] | None = None
    # For files: a number of passes (-1 is endless) in a form that the data service can share out.
    build_for_service: Callable[[int], tf.data.Dataset] | None = None
    # The setting that makes it call Python, and what to do without it.
    python_use: str | None = None
    # Why dlimp cannot tell what it does, and what to do instead.
    unknown_part: str | None = None
    # Its trajectories in any order, as NumPy values of only some keys, by their paths.
    read_keys: Callable[[list[str]], Iterator[dict[str, Any]]] | None = None
    # A digest of its files, or None if they cannot be scanned. Each call looks at them anew.
    data_digest: Callable[[], str | None] = lambda: None
    # Its `DatasetName`, and its `DatasetFiles`, if it reads files.
    name: Any = None
    files: Callable[[], Any] = lambda: None
    # The files and folders that it reads or was built from, and the `Schema` of its dataset.
    paths: Sequence[str] = ()
    about: Callable[[], Any] = lambda: None
    # What reads its source's episodes, if it reads their images too.
    reading: Any = None


def plain(dataset: tf.data.Dataset) -> tf.data.Dataset:
    wrapped = getattr(dataset, "_wrapped", None)
    return dataset if wrapped is None else wrapped


def with_origin(dataset: tf.data.Dataset, origin: Origin) -> tf.data.Dataset:
    setattr(dataset, _ORIGIN, origin)
    return dataset


def as_loaded(dataset: tf.data.Dataset, identity: Callable[[], Any], **facts: Any) -> Any:
    """Marks a loader's result, adding to what is known of the epoch keys that it grew from."""
    (keys,) = origins(dataset)
    both = functools.cache(lambda: [keys.identity(), identity()])
    return with_origin(dataset, replace(keys, identity=both, **facts))


def origin_of(stage: tf.data.Dataset) -> Origin | None:
    return getattr(stage, _ORIGIN, None)


def with_choices(chosen: tf.data.Dataset, choices: tf.data.Dataset) -> tf.data.Dataset:
    """`choose_from_datasets` hides the dataset that chooses behind a bare variant."""
    setattr(given_inputs(chosen)[0], _CHOICES, choices)
    return chosen


def choices_behind(stage: tf.data.Dataset) -> tf.data.Dataset | None:
    return getattr(stage, _CHOICES, None)


def with_recipe(stage: tf.data.Dataset, call: Any) -> tf.data.Dataset:
    """Notes of a map that its function is a recipe's, or with None that it is not."""
    setattr(stage, _RECIPE, call)
    return stage


def recipe_of(stage: tf.data.Dataset) -> Any:
    return getattr(stage, _RECIPE, None)


def origins(dataset: tf.data.Dataset) -> list[Origin]:
    return [origin for stage in stages(dataset) if (origin := origin_of(stage))]


def kind(stage: tf.data.Dataset) -> str:
    """Such as `Map` or `Batch`, whether parallel or not."""
    return type(stage).__name__.strip("_").removeprefix("Parallel").removesuffix("Dataset")


def is_known(stage: tf.data.Dataset) -> bool:
    return kind(stage) in _KNOWN and type(stage).__module__.startswith("tensorflow.")


def is_enumeration(stage: tf.data.Dataset) -> bool:
    """`enumerate` hides its range behind a bare variant."""
    if kind(stage) != "Variant":
        return False
    nodes = graph_of(tf.data.experimental.to_variant(stage)).node
    return [node.op for node in nodes if "Dataset" in node.op] == ["RangeDataset"]


def inputs(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [plain(source) for source in given_inputs(stage)]


def given_inputs(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    """As the stage was given them, so some may be `DLataset`s."""
    return [] if origin_of(stage) else stage._inputs()


def stages(
    dataset: tf.data.Dataset, stop: Callable[[tf.data.Dataset], bool] = lambda _: False
) -> Iterator[tf.data.Dataset]:
    """Each stage once, from the last back to the sources, leaving out all from a `stop` back."""
    pending, seen = [plain(dataset)], set()
    while pending:
        stage = pending.pop()
        if id(stage) not in seen and not stop(stage):
            seen.add(id(stage))
            yield stage
            pending.extend(inputs(stage))


def is_endless(dataset: tf.data.Dataset) -> bool:
    """Whether it is known to repeat for ever, which tf.data forgets at a filter or a flatten."""
    # Not by recursion, since a pipeline can concatenate a thousand datasets.
    known: dict[int, bool] = {}
    pending = [plain(dataset)]
    while pending:
        stage = pending[-1]
        cardinality = int(stage.cardinality())
        if cardinality != tf.data.UNKNOWN_CARDINALITY or kind(stage) in ("Take", "TakeWhile"):
            known[id(pending.pop())] = cardinality == tf.data.INFINITE_CARDINALITY
        elif unknown := [source for source in inputs(stage) if id(source) not in known]:
            pending += unknown
        else:
            known[id(pending.pop())] = _passes_on(stage, [known[id(s)] for s in inputs(stage)])
    return known[id(plain(dataset))]


def _passes_on(stage: tf.data.Dataset, are_endless: list[bool]) -> bool:
    if kind(stage) == "DirectedInterleave":
        chooser, *choices = are_endless
        return chooser and (all if setting(stage, "stop_on_empty_dataset") else any)(choices)
    return all(are_endless) if kind(stage) == "Zip" else any(are_endless)


def setting(stage: tf.data.Dataset, name: str) -> Any:
    """A scalar argument of the stage, such as `batch_size`, or None if it has no such thing."""
    value: Any = getattr(stage, f"_{name}", None)
    return value.numpy().item() if tf.is_tensor(value) else value


def options_set(dataset: tf.data.Dataset) -> dict[str, Any]:
    """By name, those of its `tf.data.Options` that are not None."""
    return {name: value for name, value in dataset.options()._options.items() if value is not None}


def constants(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """The stage's tensor arguments, apart from how parallel it is."""
    values = [value for key, value in sorted(vars(stage).items()) if "parallel" not in key]
    flat = [v for value in values for v in (value if isinstance(value, list) else [value])]
    opaque = (tf.variant, tf.resource)
    return [value for value in flat if isinstance(value, tf.Tensor) and value.dtype not in opaque]


def with_constant(stage: tf.data.Dataset, value: str) -> tf.data.Dataset:
    """Makes `constants` report a setting that is hidden inside a function."""
    stage._dlimp_constant = tf.constant(value)
    return stage


def digest_of(tensor: tf.Tensor) -> str:
    return hashlib.sha256(tf.io.serialize_tensor(tensor).numpy()).hexdigest()


def tensors_of(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """What `from_tensors` or `from_tensor_slices` was given, as one tensor for each leaf."""
    return list(stage._tensors)


def flat_structure(dataset: tf.data.Dataset) -> dict[str, Any]:
    """The `output_types` and `output_shapes` of a raw op that yields the same elements."""
    return dict(dataset._flat_structure)


def function_graphs(stage: tf.data.Dataset) -> list[Any]:
    return [wrapper.function.graph for wrapper in stage._functions()]


def called_graphs(op: tf.Operation) -> list[Any]:
    """The branches of a `tf.cond` or a `tf.switch_case`, or the body of a `tf.function`."""
    if op.type in ("If", "StatelessIf"):
        called = [op.get_attr("then_branch"), op.get_attr("else_branch")]
    elif op.type in ("Case", "StatelessCase"):
        called = op.get_attr("branches")
    else:
        called = [op.get_attr("f")] if op.type.endswith("PartitionedCall") else []
    graphs = [getattr(op.graph._get_function(one.name), "graph", None) for one in called]
    return [] if None in graphs else graphs


def hidden_inputs(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """The variants of datasets that it holds as elements, or that its functions capture."""
    if origin_of(stage):
        return []
    leaves = tf.nest.flatten(stage.element_spec)
    holds_datasets = any(isinstance(leaf, tf.data.DatasetSpec) for leaf in leaves)
    if kind(stage) == "Variant" or (holds_datasets and not inputs(stage)):
        return [tf.data.experimental.to_variant(stage)]
    captured = [t for wrapper in stage._functions() for t in wrapper.function.captured_inputs]
    return [tensor for tensor in captured if tensor.dtype == tf.variant]


def graph_of(variant: tf.Tensor, keeps_devices: bool = False) -> tf.compat.v1.GraphDef:
    """The whole pipeline of a dataset, with its loaders and its hidden inputs."""
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
        strip_device_assignment=not keeps_devices,
    )
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def dataset_from(graph: tf.compat.v1.GraphDef, like: tf.data.Dataset) -> tf.data.Dataset:
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, like.element_spec)


def function_nodes(stage: tf.data.Dataset) -> list[tf.compat.v1.NodeDef]:
    """The ops in the stage's functions, and in all that those call."""
    return [node for graph in function_graphs(stage) for node in nodes_in(graph.as_graph_def())]


def op_types(stage: tf.data.Dataset) -> set[str]:
    return {node.op for node in function_nodes(stage)}


def nodes_in(graph: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return [node for body in bodies for node in body]


def repeated_on(stage: tf.data.Dataset, source: tf.data.Dataset) -> tf.data.Dataset:
    """A stage that has one input and no state, on another source. No function is traced again."""
    if kind(stage) == "Batch":
        return source.batch(setting(stage, "batch_size"), setting(stage, "drop_remainder"))
    if kind(stage) == "Prefetch":
        return source.prefetch(setting(stage, "buffer_size"))
    if kind(stage) == "Options":
        return source.with_options(stage.options())
    if kind(stage) in ("Restructured", "Unbatch"):
        variant = tf.data.experimental.to_variant(source)
        if kind(stage) == "Unbatch":
            variant = tf.raw_ops.UnbatchDataset(input_dataset=variant, **stage._flat_structure)
        return keep_alive(tf.data.experimental.from_variant(variant, stage.element_spec), source)
    function = stage._functions()[0].function
    arguments = {
        "input_dataset": tf.data.experimental.to_variant(source),
        "other_arguments": function.captured_inputs,
        **stage._flat_structure,
    }
    calls = setting(stage, "num_parallel_calls")
    if kind(stage) == "Filter":
        variant = tf.raw_ops.FilterDataset(predicate=function, **arguments)
    elif calls is None:
        variant = tf.raw_ops.MapDataset(f=function, preserve_cardinality=True, **arguments)
    else:
        arguments |= {"f": function, "preserve_cardinality": True}
        variant = tf.raw_ops.ParallelMapDatasetV2(num_parallel_calls=calls, **arguments)
    mapped = tf.data.experimental.from_variant(variant, stage.element_spec)
    return keep_alive(mapped, stage, source)


def keep_alive(dataset: tf.data.Dataset, *parts: Any) -> tf.data.Dataset:
    """A variant does not keep alive the Python functions that its graph calls, so this does."""
    dataset._dlimp_holds = parts
    return dataset
