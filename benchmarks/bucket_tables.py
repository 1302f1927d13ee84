"""Reads frame tables from emulated buckets that answer each request 30 ms late.

python benchmarks/bucket_tables.py PHOTOS [--lerobot FOLDER] [--rounds 3] [--cache]

The emulators hold and list the objects. They take milliseconds of these same cores for a request,
so the server that adds the delay answers ranged reads itself, from the same files.

Each run is timed from a new loader to its last batch, so nothing is fetched off the clock.
"""

import argparse
import asyncio
import contextlib
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import emulators

DELAY, BATCH = 0.03, 64
RANGED = (
    b'HTTP/1.1 206 -\r\netag: "1"\r\nlast-modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n'
    b"content-length: %d\r\ncontent-range: bytes %d-%d/%d\r\n\r\n%b"
)


def serve(scheme: str, folders: dict[str, Path], ports: Any, counts: Any) -> None:
    @functools.cache
    def opened(target: bytes) -> tuple[int, int]:
        _, _, folder, rest = unquote(target.decode()).split("/", 3)
        file = os.open(folders[folder] / rest, os.O_RDONLY)
        return file, os.fstat(file).st_size

    def ranged(head: bytes, wanted: bytes) -> bytes:
        (first, last), (file, size) = map(int, wanted.split(b"-")), opened(head.split(b" ", 2)[1])
        counts[0], counts[1] = counts[0] + 1, counts[1] + last + 1 - first
        body = os.pread(file, last + 1 - first, first)
        return RANGED % (len(body), first, last, size, body)

    def emulated(head: bytes, body: bytes) -> bytes:
        first, *lines = head.decode().split("\r\n")
        given = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        status, headers, body = behind(*first.split()[:2], given, body)
        headers = {"content-length": len(body), **headers, "connection": "keep-alive"}
        listed = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 {status} -\r\n{listed}\r\n".encode() + body

    class Connection(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self.transport, self.received = transport, bytearray()

        def data_received(self, data: bytes) -> None:
            self.received += data
            if (end := self.received.find(b"\r\n\r\n")) < 0:
                return
            head = bytes(self.received[:end])
            if len(self.received) >= end + 4 + int(header(head, b"content-length: ") or 0):
                loop.call_later(DELAY, self.answer, head, bytes(self.received[end + 4 :]))
                self.received.clear()

        def answer(self, head: bytes, body: bytes) -> None:
            wanted = header(head, b"range: bytes=")
            self.transport.write(ranged(head, wanted) if wanted else emulated(head, body))

    loop = asyncio.new_event_loop()
    with emulators.emulator(scheme) as behind:
        listening = loop.create_server(Connection, emulators.LOOPBACK, 0, backlog=2048)
        ports.put(loop.run_until_complete(listening).sockets[0].getsockname()[1])
        loop.run_forever()


def header(head: bytes, start: bytes) -> bytes:
    return head.partition(b"\r\n" + start)[2].partition(b"\r")[0]


@contextlib.contextmanager
def bucket(scheme: str, folders: dict[str, Path]) -> Iterator[Callable[[], np.ndarray]]:
    """Yields a meter of the ranges and bytes that were sent, and both sides' seconds of CPU."""
    spawn = multiprocessing.get_context("spawn")
    ports, counts = spawn.Queue(), spawn.RawArray("q", 2)
    server = spawn.Process(target=serve, args=(scheme, folders, ports, counts), daemon=True)
    server.start()
    times = psutil.Process(server.pid).cpu_times
    try:
        with emulators.clients_at(ports.get(timeout=120)):
            yield lambda: np.array([*counts[:], time.process_time(), sum(times()[:2])])
    finally:
        server.kill()


def measure(url: str, folder: Path, split: str, meter: Any, args: argparse.Namespace) -> str:
    import dlimp as dl
    from dlimp._base import buckets, storage
    from dlimp._cli.measuring import OPENVLA_AUGMENTATION
    from dlimp._tf.pipeline.fetch import unfetched_shards

    recipe = dl.Recipe(images={"size": 224, "augment": OPENVLA_AUGMENTATION})

    def run(table: dl.FrameTable, cache: Any, batches: int) -> list[float]:
        """Frames a second, and what the meter counted for each frame."""
        buckets.caches.clear()
        buckets.caches.update(cache)
        epochs = -(-batches * BATCH // len(table))
        options: Any = {"epochs": epochs, "start": epochs * len(table) - batches * BATCH}
        start, before = time.perf_counter(), meter()
        loader = dl.Loader(table, BATCH, recipe=recipe, seed=0, **options)
        frames = sum(len(batch["action"]) for batch in loader)
        return [frames / (time.perf_counter() - start), *(meter() - before) / frames]

    with tempfile.TemporaryDirectory() as scratch:
        episodes = dl.DLataset.from_path(folder, split, False, lazy=True)
        shards = [getattr(one, "path", None) for one in unfetched_shards(episodes).values()]
        files = [p for p in folder.rglob("*") if p.is_file()]
        for path in (p for p in files if ".tfrecord" not in p.name or str(p) in shards):
            storage.copy(str(path), f"{url}/{path.relative_to(folder)}")
        local = episodes.to_table()
        remote = dl.DLataset.from_path(url, split, False, lazy=True).to_table(scratch)
        sides: list[tuple[dl.FrameTable, Any]] = [(local, {}), (remote, {})]
        if args.cache:
            sides.append((dl.FrameTable.open(scratch, cache_dir=scratch), dict(buckets.caches)))
        batches = max(1, round(run(local, {}, 4)[0] * args.seconds / BATCH))
        # This opens the connections, and fills the cache.
        for side in sides[1:]:
            run(*side, batches)
        runs = np.array([[run(*side, batches) for side in sides] for _ in range(args.rounds)])
        buckets.caches.clear()
    shares = [f"{share:.0%}" for share in np.median(runs[:, 1:, 0] / runs[:, :1, 0], 0)]
    (rate, _, _, alone, _), (_, requests, sent, client, server) = np.median(runs, 0)[:2]
    return (
        f"{rate:,.0f} | {shares[0]} | {shares[1] if args.cache else '-'} | {requests:.1f} | "
        f"{sent / 1e3:.0f} | {alone * 1e3:.2f} | {client * 1e3:.2f} | {server * 1e3:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photographs")
    parser.add_argument("--lerobot", type=Path, help="a small LeRobot dataset with video")
    parser.add_argument("--schemes", nargs="+", choices=["gs", "s3"], default=["gs", "s3"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of a local run, roughly")
    parser.add_argument("--cache", action="store_true", help="also read through a full cache")
    parser.add_argument("--data", type=Path, help="a folder to keep the datasets in, for next time")
    args = parser.parse_args()

    from photo_dataset import Datasets

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        data = Datasets(args.photos, args.data or Path(scratch))
        folders = {"bridge": data["bridge"], "octo": data["octo"]}
        folders |= {"lerobot": args.lerobot.resolve()} if args.lerobot else {}
        print(
            "| | Local frames/s | Bucket | Cached | Requests a frame | kB a frame | CPU ms a "
            "frame, local | From the bucket | The server's |"
        )
        print("|---" * 9 + "|")
        for scheme in args.schemes:
            with bucket(scheme, folders) as meter:
                for name, folder in folders.items():
                    url = f"{scheme}://{emulators.BUCKET}/{name}"
                    split = "train" if name == "lerobot" else "train[:25%]"
                    print(f"| {url} | {measure(url, folder, split, meter, args)} |", flush=True)


if __name__ == "__main__":
    main()
