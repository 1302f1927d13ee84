"""Finds the dispatcher, and keeps TensorFlow's servers to loopback.

Those bind every interface, whatever address they advertise, and have no setting against it. So
their sockets are tied to the loopback device afterwards, which `ss -ltn` shows as `*%lo:PORT`.
"""

import contextlib
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

_LOOPBACK = "lo"
_RETRY_SECONDS = 0.2


def read_address(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit("//" + str(address).removeprefix("grpc://"))
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise ValueError(f"The dispatcher's address must be HOST:PORT. Got {address!r}.")


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def await_dispatcher(address: str, seconds: float) -> None:
    """TensorFlow would go on trying for an hour or more, in silence and deaf to Ctrl-C."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            wait = max(deadline - time.monotonic(), _RETRY_SECONDS)
            return socket.create_connection(read_address(address), wait).close()
        except OSError as error:
            if time.monotonic() >= deadline:
                raise ConnectionError(
                    f"No dispatcher answers at {address} ({error}). Start one with `dlimp serve "
                    "dispatcher`, and add --expose if it is on another machine."
                ) from None
        time.sleep(_RETRY_SECONDS)


def free_port(port: int) -> int:
    """`port`, or any free one for 0. gRPC would share a busy one with the server that has it."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise OSError(
                f"Cannot use port {port}: {error.strerror}. Pass another --port."
            ) from None
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def loopback_only(port: int) -> Iterator[None]:
    """A server that starts on `port` inside this block never hears from another machine."""
    with contextlib.ExitStack() as decoys:
        try:
            if sys.platform != "linux":
                raise OSError(sys.platform)
            for _, device in socket.if_nameindex():
                if device != _LOOPBACK:
                    decoys.enter_context(_decoy(device, port))
        except OSError as error:
            raise OSError(
                f"Keeping a server to loopback needs Linux 5.7 or later ({error}). Behind a "
                "firewall, pass `--expose localhost`."
            ) from None
        yield
        listeners = list(_listeners(port))
        if not listeners:
            raise OSError(f"Found no socket on port {port} to keep to loopback.")
        for listener in listeners:
            with listener:
                _tie(listener, _LOOPBACK)


def _decoy(device: str, port: int) -> socket.socket:
    """Takes the device's connections and answers none, since Linux prefers the narrower socket."""
    decoy = socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET)
    _tie(decoy, device)
    if decoy.family == socket.AF_INET6:
        decoy.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    decoy.bind(("", port))
    decoy.listen()
    return decoy


def _tie(sock: socket.socket, device: str) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())


def _listeners(port: int) -> Iterator[socket.socket]:
    """Copies of this process's sockets that listen on `port`, on every device."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):
            if not os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                continue
            found = socket.socket(fileno=os.dup(number))
            if (
                found.family in (socket.AF_INET, socket.AF_INET6)
                and found.getsockname()[1] == port
                and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                and not found.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
            ):
                yield found
            else:
                found.close()
