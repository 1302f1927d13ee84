"""`Loader`: NumPy batches from tables, without TensorFlow."""

import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle

from dlimp._base import states, trees
from dlimp._base.arguments import positive, require_whole
from dlimp._base.trees import Tree
from dlimp._media.decoding import rgb_unless_known
from dlimp._media.rendering import Rendering
from dlimp._recipe.recipe import Recipe
from dlimp._statistics.compute import Elements
from dlimp._table import prefetch
from dlimp._table.batches import Batching
from dlimp._table.frame_table import FrameTable
from dlimp._table.sampling import Place, read_sampling


class Loader:
    """Batches of the frames of tables, as nested dicts of NumPy arrays, made ahead by threads.

    They equal those of `from_tables(...).frame_map(recipe.train).batch(n)`, and each takes the
    other's state. Without `epochs` it is endless, and each `for` goes on where the last stopped.
    With `epochs`, each `for` starts the next run of that many, unless a state has just been loaded.

    Args:
        tables: One table, or several with the same keys.
        batch_size: The frames in a batch of this process.
        recipe: It is applied to every frame. Images that it does not match stay encoded. Without
            one, all are decoded at their stored size.
        train: If false, the recipe's `eval` is applied in the place of its `train`.
        transform: Your function of each batch. It runs in the workers, on several batches at once.
        workers: Threads, by default one for each core. A spare one covers their waits. With 0,
            the caller's thread does the work.
        sharding: A JAX sharding or device to copy batches to, as in `DLataset.iterator`.
        drop_remainder: Whether to leave out a short last batch.
        options: Those of `DLataset.from_tables`: `weights`, `seed`, `shuffle`, `window`, `fill`,
            `rate`, `interpolate`, `goal`, `where`, `frame_weights`, `balance`, `drop_last_frames`,
            `shard`, `start` and `epochs`.

    Attributes:
        wait_seconds: The total time that the caller has been kept waiting for data.
    """

    def __init__(
        self,
        tables: FrameTable | Sequence[FrameTable],
        batch_size: int,
        *,
        recipe: Recipe | None = None,
        train: bool = True,
        transform: Callable[[Tree], Any] | None = None,
        workers: int | None = None,
        sharding: Any = None,
        drop_remainder: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(recipe, Recipe | None):
            raise TypeError(
                f"recipe must be a Recipe. Pass a function as transform=. Got {recipe!r}."
            )
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of a batch. Got {transform!r}.")
        if workers is not None:
            require_whole("workers", workers, 0, 1024)
        try:
            self._sampling = read_sampling(tables, **options)
        except TypeError as error:
            raise TypeError(str(error).replace(read_sampling.__name__, "Loader")) from None
        if recipe is not None:
            self._sampling = replace(self._sampling, spec=recipe._fitted(self._sampling.spec))
        spec, size = self._sampling.spec, positive("batch_size", batch_size)
        known, numbers = spec.encodings(), None
        if recipe is None:
            stored = {path: known[trees.join(path)] for path in spec.origins}
            cameras = {path for path, one in stored.items() if one and not one.is_padding}
            cameras |= {path for path in spec.lazy_paths() if stored[path] is None}
            renderings = {
                path: Rendering(rgb_unless_known(stored[path])) for path in sorted(cameras)
            }
        else:
            numbers, renderings = recipe._for_core(
                spec.specs, known, {} if train else {"train": False}
            )
        self._batching = Batching(spec, size, numbers, renderings, transform)
        self._workers, self._drops = workers, bool(drop_remainder)
        self._placement: Any = None
        if sharding is not None:
            from dlimp._jax import devices, hosts

            hosts.require_fitting_tables(self._sampling, sharding)
            self._placement = devices.Placement(sharding, size)
        self.wait_seconds = 0.0
        self._place = Place(self._sampling.sequence.seed, 0, self._sampling.start)
        # What gave that place: "begun" for a `for`, "loaded" for a state, or "set" for `set_epoch`.
        self._phase = ""
        # How often the place was set or taken. It tells PyTorch's workers whose place is the later.
        self._moves = 0
        # The batches that are under way from that place on, and the process that makes them.
        self._stream: tuple[Generator[Any, None, None], int] | None = None
        self._closings = 0
        # Once `dlimp.torch` has wrapped it, the places of its copies in other processes.
        self._copies: Any = None

    def __iter__(self) -> Iterator[Any]:
        is_endless, closings = self._sampling.is_endless, self._closings
        if self._copies and (later := self._copies.after_workers(self)):
            self._move(later)
        self._move(self._upcoming(), "begun", keeps_stream=is_endless)
        place, batches = self._place, None
        while closings == self._closings:
            # An endless `for` follows a state that is loaded meanwhile.
            if is_endless or batches is None:
                if (stream := self._stream) is None or stream[1] != os.getpid():
                    stream = self._stream = self._batches(self._place), os.getpid()
                batches, self._phase = stream[0], "begun"
            start = time.perf_counter()
            try:
                batch = next(batches)
            except StopIteration:
                break
            except BaseException:
                # The next `for` tries that batch again, if the loader is endless.
                self._stream = None
                raise
            finally:
                self.wait_seconds += time.perf_counter() - start
            yield batch
            del batch
        if self._starts(place):
            raise RuntimeError("This loop's loader has been closed, or used for another loop.")
        if place is self._place:
            self._move(self._upcoming())

    def __len__(self) -> int:
        """The number of batches in a run."""
        if self._sampling.is_endless:
            raise TypeError("This loader is endless. For a length, give it epochs=.")
        return len(self._starts(self._beginning(self._place.first)))

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `for` run number `epoch`, from 0. An endless loader just goes on.

        If a state is loaded before that `for` too, the later of the two places counts.
        """
        require_whole("epoch", epoch, 0)
        first = int(epoch) * self._sampling.sequence.end
        if not self._sampling.is_endless and (self._phase != "loaded" or first > self._place.first):
            self._move(self._beginning(first), "set")

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch, as plain values that JSON can hold."""
        if self._copies and self._copies.after_workers(self):
            raise ValueError(
                "DataLoader's workers run ahead, so this loader cannot know which batches were "
                "used. Use num_workers=0, or save torchdata's StatefulDataLoader."
            )
        return self._state_of(self._place)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues where a loader of the same tables, weights and seed was, or refuses."""
        place = self._place_in(state_dict)
        # torchdata loads its state only as a loop begins, and so after that loop's `set_epoch`.
        is_set = self._phase == "set" and not (self._copies and self._copies.after_workers(self))
        self._move(place.or_later(self._place) if is_set else place, "loaded")

    def close(self) -> None:
        """Stops the workers and frees their batches. Another `for` starts them again."""
        self._closings += 1
        self._stop()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> bytes:
        # Unlike pickle, it takes a transform that is a lambda.
        return bytes(cloudpickle.dumps({**vars(self), "_stream": None, "_copies": None}))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def _elements(self, caller: str) -> Elements:
        if caller == "compute_statistics" and (self._batching.numbers or self._batching.transform):
            raise ValueError(f"{caller} takes a loader without a recipe or a transform.")
        return self._sampling.elements()

    def _state_of(self, place: Place) -> dict[str, Any]:
        sampling = self._sampling
        return states.sealed(place.to_json(), sampling.identity(), sampling.spec.paths_on_hub)

    def _place_in(self, state: Mapping[str, Any]) -> Place:
        states.require_fitting(state, self._sampling.identity())
        return self._sampling.place_in(state)

    def _move(self, place: Place, phase: str = "", keeps_stream: bool = False) -> None:
        if not keeps_stream:
            self._stop()
        self._place, self._phase, self._moves = place, phase, self._moves + 1
        if self._copies:
            self._copies.announce(self)

    def _stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            # Another thread may be waiting for a batch, and then stops after it.
            with contextlib.suppress(ValueError):
                stream[0].close()

    def _beginning(self, first: int) -> Place:
        return Place(self._place.seed, first, first or self._sampling.start)

    def _after(self, place: Place) -> Place:
        """Where the `for` after one from this place begins."""
        if self._sampling.is_endless:
            return place
        return replace(self._beginning(place.first + self._sampling.sequence.end), seed=place.seed)

    def _upcoming(self) -> Place:
        return self._after(self._place) if self._phase == "begun" else self._place

    def _starts(self, place: Place) -> range:
        return self._sampling.from_place(place).starts(self._batching.size, self._drops)

    def _batches(self, place: Place, worker: int = 0, among: int = 1) -> Generator[Any, None, None]:
        """One worker's share of the batches from `place` on, which it moves as they are taken."""
        sampling, starts = self._sampling.from_place(place), self._starts(place)
        count = (
            prefetch.default_workers(sampling, among) if self._workers is None else self._workers
        )
        tasks = prefetch.batches(self._batching, sampling, starts[worker::among], int(count))
        tasks = prefetch.placed(tasks, self._placement) if self._placement else tasks
        return _delivered(tasks, place, starts.step * among, sampling.sequence.end)


def _delivered(tasks: prefetch.Tasks, place: Place, stride: int, end: int) -> Any:
    """It holds no reference to its loader, whose threads therefore end when that is dropped."""
    with contextlib.closing(tasks):
        for task in tasks:
            batch = [task.result()]
            place.position, place.step = min(place.position + stride, end), place.step + 1
            del task
            yield batch.pop()
