"""Sends a pipeline to the service, with its loaders in a form that workers can share out."""

from collections.abc import Iterator

import tensorflow as tf

from dlimp._tf import lineage
from dlimp._tf.pipeline.fetch import unfetched_shards
from dlimp._tf.service import graphs, network, obstacles


def distributed(dataset: tf.data.Dataset, address: str, timeout: float) -> tf.data.Dataset:
    obstacles.require_distributable(dataset)
    graph = graphs.substituted(dataset, _service_loaders(dataset))
    graphs.keep_splits(graph)
    graphs.drop_warnings(graph)
    obstacles.require_no_python(lineage.nodes_in(graph), "a dataset that one of its functions uses")
    network.await_dispatcher(address, timeout)

    on_workers = tf.data.Options()
    on_workers.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    service = tf.data.experimental.service
    # Images gain too little from compression to pay for it.
    receive = service.distribute(service.ShardingPolicy.DYNAMIC, address, compression=None)
    received = receive(lineage.dataset_from(graph, dataset).with_options(on_workers))
    lineage.with_origin(received, lineage.Origin(lambda: address, shards=unfetched_shards(dataset)))

    # tf.distribute would keep every n-th element of a stream whose order differs on each host.
    here = tf.data.Options()
    here.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return received.with_options(here)


def _service_loaders(dataset: tf.data.Dataset) -> Iterator[tuple[tf.data.Dataset, ...]]:
    """Each loader, and what replaces it. One that knows of its `repeat` can reorder each pass."""

    def is_repeated_loader(stage: tf.data.Dataset) -> bool:
        return lineage.kind(stage) == "Repeat" and any(
            map(lineage.origin_of, lineage.inputs(stage))
        )

    for stage in filter(is_repeated_loader, lineage.stages(dataset)):
        (origin,) = lineage.origins(stage)
        if origin.build_for_service:
            yield stage, origin.build_for_service(lineage.setting(stage, "count"))
    for stage in lineage.stages(dataset, stop=is_repeated_loader):
        if (loader := lineage.origin_of(stage)) and loader.build_for_service:
            yield stage, loader.build_for_service(1)
