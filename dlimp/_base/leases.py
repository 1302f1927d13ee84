"""Locks in a bucket. Each is an object that its holder keeps writing, by conditional writes.

One that stays the same for `SECONDS` was left by a process that is gone, and is taken over. No two
hosts' clocks are compared.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import filelock

from dlimp._base import buckets, clients
from dlimp._base.buckets import BucketError
from dlimp._base.notices import warn_once

SECONDS = 30.0


class _Lease:
    def __init__(self, path: str) -> None:
        self.path, self._owner, self._renewed = path, uuid.uuid4().hex.encode(), 0.0
        self._version: Any = None
        self._turn = threading.Lock()

    def acquire(self, waits: bool) -> None:
        seen, since = None, 0.0
        while not self._write("create"):
            while version := self._read()[1]:
                if version != seen:
                    if seen and not waits:
                        raise filelock.Timeout(self.path)
                    seen, since = version, time.monotonic()
                elif time.monotonic() > since + SECONDS and self._write(version):
                    return
                elif time.monotonic() > since + SECONDS / 3:
                    warn_once(
                        f"Waiting {SECONDS:.0f} s for {self.path}, which a stopped write left."
                    )
                time.sleep(SECONDS / 30)
        if self._put("create"):
            buckets.SYSTEM.remove(self.path)
            raise BucketError(
                f"{self.path} cannot be locked, since its server ignores conditional writes. "
                "Write to a local folder, and upload that."
            )

    def confirm(self, within: float = 1 / 3) -> None:
        """Raises unless it is still held. It is renewed if older than this part of `SECONDS`."""
        with self._turn:
            # The monotonic clock stands still while a host sleeps.
            if self._version and 0 <= time.time() - self._renewed < within * SECONDS:
                return
            if not (self._version and self._write(self._version)):
                self._version = None
                raise BucketError(
                    f"Another process has taken over {self.path}, since this one was silent for "
                    f"{SECONDS:.0f} s. Let that one finish."
                )

    def renew_until(self, ended: threading.Event) -> None:
        while not ended.wait(SECONDS / 6):
            # The next write raises what is still wrong then.
            with contextlib.suppress(BucketError):
                self.confirm(0)

    def _write(self, mode: Any) -> bool:
        began = time.time()
        if not (version := self._put(mode)):
            # A retry is refused if the first try went through.
            contents, version = self._read()
            if not contents.startswith(self._owner):
                return False
            began = self._renewed if self._version else began
        self._version, self._renewed = version, began
        return True

    def _put(self, mode: Any) -> Any:
        with buckets.reaching(self.path, "written") as (client, name):
            try:
                # At S3 the version follows from the contents, so those must differ each time.
                contents = self._owner + uuid.uuid4().hex.encode()
                return _version(client.store.put(name, contents, mode=mode))
            except Exception as error:
                if not clients.is_error(error, "AlreadyExists", "Precondition"):
                    raise
        return None

    def _read(self) -> tuple[bytes, Any]:
        with contextlib.suppress(FileNotFoundError), buckets.reaching(self.path, "read") as found:
            reply = found[0].store.get(found[1])
            version = _version(reply.meta)
            return bytes(reply.bytes()), version
        return b"", None


def _version(described: Any) -> dict[str, str]:
    return {key: described[key] for key in ("e_tag", "version") if described[key]}


@contextlib.contextmanager
def holding(path: str, waits: bool) -> Iterator[None]:
    """Unless it `waits`, raises `filelock.Timeout` once another holder shows that it is alive."""
    lease, ended = _Lease(path), threading.Event()
    lease.acquire(waits)
    # The last holder has written since anything was listed.
    buckets.forget()
    renewing = threading.Thread(target=lease.renew_until, args=[ended], daemon=True)
    buckets.guards.add(lease.confirm)
    try:
        renewing.start()
        yield
    finally:
        ended.set()
        buckets.guards.discard(lease.confirm)
        renewing.join()
        # One that cannot be deleted runs out by itself.
        with contextlib.suppress(BucketError):
            lease.confirm()
            buckets.SYSTEM.remove(path)
