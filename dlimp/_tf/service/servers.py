"""Starts TensorFlow's dispatcher and workers, on loopback unless they are exposed under a name."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dlimp import _native
from dlimp._tf.service import network

_DISPATCHER_WAIT_SECONDS = 600


def start_dispatcher(port: int, exposed_as: str | None) -> tuple[Any, str]:
    """The server, which stops once it is dropped, and its address."""
    service = tf.data.experimental.service

    def start(port: int, _: str) -> Any:
        return service.DispatchServer(service.DispatcherConfig(port))

    return _started(start, port, exposed_as)


def start_worker(dispatcher: str, port: int, exposed_as: str | None) -> tuple[Any, str]:
    service = tf.data.experimental.service
    if not exposed_as and not network.is_loopback(network.read_address(dispatcher)[0]):
        raise ValueError(
            f"The dispatcher at {dispatcher} serves other machines, which could not reach a "
            "worker on loopback. Pass --expose."
        )
    # Loads the ops, and warns if it cannot.
    _native.is_active()
    network.await_dispatcher(dispatcher, _DISPATCHER_WAIT_SECONDS)

    def start(port: int, address: str) -> Any:
        target = dispatcher.removeprefix("grpc://")
        return service.WorkerServer(service.WorkerConfig(target, address, port))

    return _started(start, port, exposed_as)


def _started(start: Callable[[int, str], Any], port: int, name: str | None) -> tuple[Any, str]:
    port = network.free_port(port)
    address = f"{name or '127.0.0.1'}:{port}"
    with contextlib.nullcontext() if name else network.loopback_only(port):
        return start(port, address), address
