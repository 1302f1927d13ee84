"""The hidden folder that holds a write's finished shards, so that a later run can go on from them.

Shard N is `N.shard`, and `N.json` is its `ShardInfo`. Neither name reads as a dataset.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import filelock

from dlimp._base import storage
from dlimp._formats.records.manifest import Shard
from dlimp._write.tasks import Inputs, Task

VERSION = 2
_SETTINGS, _MOVES, _LOCK = "settings.json", "moves.json", "lock"
# What is stored of a `ShardInfo`.
_INFO_KEYS = (
    *("episodes", "frames", "bytes", "fingerprints", "skipped", "fields"),
    *("first_number", "first_checksum", "identities"),
)


@dataclass
class ShardInfo:
    episodes: int = 0
    frames: int = 0
    bytes: int = 0
    # Of each input that this shard accounts for, written or skipped.
    fingerprints: list[int] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    # Of this shard and all before it.
    fields: dict[str, Any] = field(default_factory=dict)
    # The input number and the checksum of its first record.
    first_number: int = -1
    first_checksum: str = ""
    # Of its episodes, in a conversion.
    identities: list[str] = field(default_factory=list)


class Draft:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        # Where Beam leaves each record before it is given a shard.
        self.parts_folder = self.path("parts")
        self.shard_infos: list[ShardInfo] = []

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def shard_path(self, number: int) -> str:
        return self.path(f"{number}.shard")

    @contextlib.contextmanager
    def claimed(self, output: str) -> Iterator[None]:
        """Keeps other writers out. A failure that leaves nothing to resume leaves no folder."""
        storage.system(self.folder).makedirs(self.folder)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(storage.lock(self.path(_LOCK), timeout=0))
            except filelock.Timeout:
                raise FileExistsError(f"Another process is writing {output}.") from None
            try:
                yield
            finally:
                is_useful = set(storage.names_in(self.folder)) - {_SETTINGS, _LOCK}
                if not is_useful and storage.is_bucket(self.folder):
                    # Once the lock is gone, whatever is there is the next writer's.
                    self.clear()
                elif not is_useful:
                    # On NFS an open file keeps its folder.
                    stack.close()
                    storage.remove(self.folder)

    def discard(self) -> None:
        """Deletes it, unless another process is writing it."""
        with contextlib.suppress(FileExistsError), self.claimed(self.folder):
            self.clear()

    def open(self, settings: dict[str, Any], output: str, *, is_published: bool) -> None:
        """Finds the finished shards of an earlier run with the same settings."""
        settings = json.loads(json.dumps({"version": VERSION, **settings}))
        moves = self._read(_MOVES)
        if self._read(_SETTINGS) != settings or (moves and is_published):
            self.clear()
            storage.write_json(self.path(_SETTINGS), settings)
            return
        # Takes back the shards of a run that was stopped while it moved them to `output`.
        for number, name in enumerate(moves or []):
            path = os.path.join(output, name)
            if storage.exists(path) and not storage.exists(self.shard_path(number)):
                storage.move(path, self.shard_path(number))
        storage.remove(self.path(_MOVES))
        for number in itertools.count():
            stored = self._read(f"{number}.json")
            if not stored or storage.size(self.shard_path(number)) != stored["bytes"]:
                break
            self.shard_infos.append(ShardInfo(**{key: stored[key] for key in _INFO_KEYS}))
        self.keep(len(self.shard_infos))

    def remaining(self, inputs: Inputs, is_current: Callable[[Task, str], bool]) -> Iterator[Task]:
        """The tasks that no finished shard accounts for. Shards of another input are dropped.

        `is_current` says whether a task still gives the record with a checksum.
        """
        for number, info in enumerate(self.shard_infos):
            taken: list[Task] = []
            for place, fingerprint in enumerate(info.fingerprints):
                task = next(inputs.tasks, None)
                taken = taken if inputs.is_light else []
                taken += [task] if task else []
                is_same = task is not None and task.fingerprint == fingerprint
                if task and is_same and number == 0 and task.number == info.first_number:
                    # No fingerprint shows a change to the code behind `load`.
                    is_same = is_current(task, info.first_checksum)
                if is_same:
                    continue
                self.keep(number)
                if place and not inputs.is_light:
                    raise ValueError(
                        f"The episodes differ from those of the unfinished write in {self.folder}, "
                        "and some were consumed in finding that out. The shards that differ are "
                        "now deleted. Run the write again."
                    )
                return itertools.chain(taken, inputs.tasks)
        return inputs.tasks

    def add(self, info: ShardInfo) -> None:
        stored = {key: getattr(info, key) for key in _INFO_KEYS}
        storage.write_json(self.path(f"{len(self.shard_infos)}.json"), stored)
        self.shard_infos.append(info)

    def keep(self, count: int) -> None:
        """Deletes all shards but the first `count`, and what a killed run left half written."""
        del self.shard_infos[count:]
        storage.remove_partials(self.folder)
        for name in storage.names_in(self.folder):
            stem = name.partition(".")[0]
            if stem.isdigit() and int(stem) >= count:
                storage.remove(self.path(name))

    def drop_from_first_skip(self) -> None:
        self.keep(len(list(itertools.takewhile(lambda r: not r.skipped, self.shard_infos))))

    def move_out(self, output: str, shards: Sequence[Shard]) -> None:
        storage.write_json(self.path(_MOVES), [shard.name for shard in shards])
        moves = [(self.shard_path(n), os.path.join(output, s.name)) for n, s in enumerate(shards)]
        storage.each(lambda move: storage.move(*move), moves, output)

    def clear(self) -> None:
        # The settings go first, since nothing is trusted without them.
        storage.remove(self.path(_SETTINGS))
        storage.remove_all([self.path(n) for n in storage.names_in(self.folder) if n != _LOCK])

    def _read(self, name: str) -> Any:
        path = self.path(name)
        try:
            return json.loads(storage.read(path)) if storage.exists(path) else None
        except ValueError:
            # A power cut can leave a file empty.
            return None
