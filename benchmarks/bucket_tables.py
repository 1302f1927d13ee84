"""Reads frame tables from emulated buckets that answer each request 30 ms late.

python benchmarks/bucket_tables.py PHOTOS [--lerobot FOLDER]

The emulators hold and list the objects. They take milliseconds of these same cores for a request,
so the server that adds the delay answers ranged reads itself, from the same files.
"""

import argparse
import asyncio
import contextlib
import functools
import gc
import http.client
import io
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import emulators

DELAY, BATCH = 0.03, 64


def serve(scheme: str, folders: dict[str, Path], ports: Any, sent: Any) -> None:
    @functools.cache
    def opened(target: str) -> tuple[int, int]:
        name = unquote(urlsplit(target).path).partition(f"/{emulators.BUCKET}/")[2]
        folder, _, rest = name.removeprefix("o/").partition("/")
        file = os.open(folders[folder] / rest, os.O_RDONLY)
        return file, os.fstat(file).st_size

    async def answer(head: bytes, reader: Any) -> bytes:
        method, target, _ = head.decode().split(" ", 2)
        if wanted := head.partition(b"\r\nRange: bytes=")[2].partition(b"\r")[0]:
            (first, last), (file, size) = map(int, wanted.split(b"-")), opened(target)
            status, body = 206, os.pread(file, last + 1 - first, first)
            headers = {"content-length": len(body), "content-range": f"bytes {first}-{last}/{size}"}
            sent.value += len(body)
        else:
            given = http.client.parse_headers(io.BytesIO(head.partition(b"\r\n")[2]))
            del given["Expect"]
            body = await reader.readexactly(int(given.get("Content-Length", 0)))
            status, headers, body = emulators.forward(behind, method, target, dict(given), body)
            headers.pop("connection", None)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 {status} -\r\n{lines}\r\n".encode() + body

    async def converse(reader: Any, writer: Any) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(DELAY)
                if b"\r\nExpect: 100-continue" in head:
                    writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                writer.write(await answer(head, reader))

    async def listen() -> None:
        server = await asyncio.start_server(converse, emulators.LOOPBACK, 0, backlog=512)
        ports.put(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    with emulators.emulator(scheme) as behind:
        asyncio.run(listen())


@contextlib.contextmanager
def bucket(scheme: str, folders: dict[str, Path]) -> Iterator[Any]:
    """Yields the count of the bytes that ranged reads have been sent."""
    spawn = multiprocessing.get_context("spawn")
    ports, sent = spawn.Queue(), spawn.RawValue("q")
    server = spawn.Process(target=serve, args=(scheme, folders, ports, sent), daemon=True)
    server.start()
    try:
        with emulators.clients_at(ports.get(timeout=120)):
            yield sent
    finally:
        server.kill()


def measure(url: str, folder: Path, split: str, sent: Any, args: argparse.Namespace) -> str:
    import dlimp as dl
    from dlimp import transforms as T
    from dlimp._base import buckets, storage
    from dlimp._cli.measuring import OPENVLA_AUGMENTATION, frames_per_second
    from dlimp._tf.pipeline.fetch import unfetched_shards

    def epoch(table: dl.FrameTable, seed: int) -> tuple[int, int]:
        """The bytes that were sent, and those of the images."""
        before, frames = sent.value, dl.DLataset.from_tables(table, seed=seed, epochs=1)
        batches = (T.flatten_dict(batch) for batch in frames.batch(BATCH).iterator())
        images = sum(len(image) for b in batches for k in b if "image" in k for image in b[k])
        return sent.value - before, images

    def rate(table: dl.FrameTable, cache: Any) -> float:
        buckets.caches.clear()
        buckets.caches.update(cache)
        process = functools.partial(T.process_images, size=(224, 224), augment=OPENVLA_AUGMENTATION)
        frames = dl.DLataset.from_tables(table, seed=0).frame_map(process)
        batches = frames.batch(BATCH).iterator(prefetch=2)
        # Passes over what was fetched while the pipeline started.
        frames_per_second(batches, BATCH, args.seconds / 3)
        result = frames_per_second(batches, BATCH, args.seconds)
        del batches
        gc.collect()
        time.sleep(4 * DELAY)
        return result

    with tempfile.TemporaryDirectory() as scratch:
        episodes = dl.DLataset.from_path(folder, split, False, lazy=True)
        shards = [getattr(one, "path", None) for one in unfetched_shards(episodes).values()]
        files = [p for p in folder.rglob("*") if p.is_file()]
        for path in (p for p in files if ".tfrecord" not in p.name or str(p) in shards):
            storage.copy(str(path), f"{url}/{path.relative_to(folder)}")
        local = episodes.to_table()
        remote = dl.DLataset.from_path(url, split, False, lazy=True).to_table(scratch)
        transferred, stored = epoch(remote, 0)
        if not all(shards):
            # Frames of video are set against the packets that their share of the files holds.
            stored = sum(p.stat().st_size for p in files if p.suffix == ".mp4")
        kept = dl.FrameTable.open(scratch, cache_dir=scratch)
        second, cache = [epoch(kept, seed)[0] for seed in (1, 2)][1], dict(buckets.caches)
        sides = [(local, {}), (remote, {}), (kept, cache)]
        rates = np.array([[rate(*side) for side in sides] for _ in range(args.rounds)])
        buckets.caches.clear()
    _, direct, cached = np.median(rates / rates[:, :1], 0)
    return (
        f"{np.median(rates[:, 0]):,.0f} | {direct:.0%} | {cached:.0%} | "
        f"{transferred / stored:.2f} | {second:,}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photographs")
    parser.add_argument("--lerobot", type=Path, help="a small LeRobot dataset with video")
    parser.add_argument("--schemes", nargs="+", choices=["gs", "s3"], default=["gs", "s3"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--data", type=Path, help="a folder to keep the datasets in, for next time")
    args = parser.parse_args()

    from photo_dataset import Datasets

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        data = Datasets(args.photos, args.data or Path(scratch))
        folders = {"bridge": data["bridge"], "octo": data["octo"]}
        folders |= {"lerobot": args.lerobot.resolve()} if args.lerobot else {}
        print("| | Local frames/s | Bucket | Cached | Bytes over images' | Bytes in epoch 2 |")
        print("|---|---|---|---|---|---|")
        for scheme in args.schemes:
            with bucket(scheme, folders) as sent:
                for name, folder in folders.items():
                    url = f"{scheme}://{emulators.BUCKET}/{name}"
                    split = "train" if name == "lerobot" else "train[:12%]"
                    print(f"| {url} | {measure(url, folder, split, sent, args)} |", flush=True)


if __name__ == "__main__":
    main()
