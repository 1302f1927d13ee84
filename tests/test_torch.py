import copy
import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from factories import counting
from test_loader import record, seeds

import dlimp as dl

needed = importlib.import_module if os.environ.get("CI") else pytest.importorskip
torch = needed("torch")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

from dlimp.torch import IterableDataset  # noqa: E402


def test_yields_torch_tensors():
    batches = counting(3).flatten().map(lambda f: {"x": f["x"], "name": "a"}).batch(2)
    loader = torch.utils.data.DataLoader(IterableDataset(batches), batch_size=None)
    for _ in range(2):
        first, last = loader
        assert torch.equal(first["x"], torch.tensor([0, 1])) and last["name"] == [b"a"]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_are_refused(start_method):
    loader = torch.utils.data.DataLoader(
        IterableDataset(counting(3)), num_workers=2, multiprocessing_context=start_method
    )
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(loader)


def test_it_has_a_length_only_if_that_is_known():
    frames = counting(5).flatten()
    known = frames.apply(tf.data.experimental.assert_cardinality(5)).batch(2)
    assert len(torch.utils.data.DataLoader(IterableDataset(known), batch_size=None)) == 3
    assert len(list(IterableDataset(dataset=known))) == 3
    for unknown in (frames, known.repeat()):
        assert not hasattr(IterableDataset(unknown), "__len__")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return dl.FrameTable.from_path(
        record(tmp_path_factory.mktemp("torch") / "arm", [9, 4, 12]), resize=8
    )


def loader_of(table, **options):
    return dl.Loader(table, 4, seed=0, transform=lambda batch: batch, **{"epochs": 1, **options})


def batched(dataset, workers=0, kind=torch.utils.data.DataLoader, **options):
    return kind(dataset, batch_size=None, num_workers=workers, **options)


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
@pytest.mark.parametrize(
    ("workers", "options"),
    [(0, {}), (3, {}), (2, {"persistent_workers": True, "multiprocessing_context": "spawn"})],
)
def test_any_workers_give_the_loaders_epochs(table, workers, options):
    plain, dataset = loader_of(table), IterableDataset(loader_of(table))
    epochs, batches = [seeds(plain) for _ in range(6)], batched(dataset, workers, **options)
    assert len(batches) == 7 and epochs[0] != epochs[1]
    assert [seeds(batches), seeds(batches, 2), seeds(batches)] == [
        epochs[0],
        epochs[1][:2],
        epochs[2],
    ]
    dataset.set_epoch(4)
    assert seeds(batches) == epochs[4] and seeds(batched(dataset, 1)) == epochs[5]
    plain.set_epoch(1)
    seeds(plain, 3)
    dataset.load_state_dict(plain.state_dict())
    assert [seeds(batches), seeds(batches)] == [epochs[1][3:], epochs[2]]
    first = next(iter(batches))
    assert first["depth_image"].dtype == torch.uint16 and first["text"] == [b"lift"] * 4
    if workers:
        with pytest.raises(ValueError, match="StatefulDataLoader"):
            dataset.state_dict()


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_endless_workers_repeat_no_batch(table):
    batches = batched(IterableDataset(loader_of(table, epochs=None)), 2)
    whole, first, second = (
        seeds(loader_of(table, epochs=None), 40),
        seeds(batches, 5),
        seeds(batches, 5),
    )
    assert first == whole[:5] and all(batch in whole[5:] for batch in second)


SOURCES = {
    "loader": lambda t, _: loader_of(t),
    "tables": lambda t, _: dl.DLataset.from_tables(t, seed=0, epochs=1).batch(4),
    "filtered": lambda t, _: (
        dl.DLataset.from_tables(t, seed=0, epochs=1).filter(lambda f: f["moving"]).batch(3)
    ),
    "stream": lambda _, b: (
        dl.DLataset.from_rlds(b, "val", seed=0, keys="action").flatten().shuffle(5, seed=0).batch(3)
    ),
}


@pytest.mark.filterwarnings("ignore:.*(fork|worker|set_vital)")
@pytest.mark.parametrize(("name", "workers"), [*((name, 0) for name in SOURCES), ("loader", 3)])
def test_torchdata_resumes_anywhere(table, builder, name, workers):
    stateful = needed("torchdata.stateful_dataloader").StatefulDataLoader
    source = SOURCES[name](table, builder)

    def fresh():
        return batched(
            IterableDataset(copy.copy(source) if name == "loader" else source), workers, stateful
        )

    run, states, found = fresh(), [], []
    for _ in range(4):
        found.append([])
        for batch in run:
            found[-1].append(batch["_seed"].tolist())
            states.append((len(found) - 1, len(found[-1]), run.state_dict()))
        states.append((len(found), 0, run.state_dict()))
    assert len({str(epoch) for epoch in found}) == 4
    for epoch, step, state in states:
        if (epoch, step) in [(0, 2), (1, 0), (1, 1), (1, len(found[1]))]:
            (resumed := fresh()).load_state_dict(state)
            assert [seeds(resumed), seeds(resumed)] == [found[epoch][step:], found[epoch + 1]]
    (again := fresh()).dataset.set_epoch(2)
    assert seeds(again) == found[2]


def on_two_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = (
        os.environ
        | address
        | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
    )
    command = [sys.executable, *map(str, arguments)]
    ranks = [
        subprocess.Popen(command, env=shared | {"RANK": r}, stdout=subprocess.PIPE, text=True)
        for r in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [[line for line in out.splitlines() if "Gloo" not in line] for out in outputs]


def test_two_ranks_stop_and_resume(real_data, tmp_path):
    example = [Path(__file__).parents[1] / "examples/train_torch.py", real_data / "raw/lerobot_v3"]
    whole = on_two_ranks(*example, "--steps", 60)[0]
    parts = [
        on_two_ranks(*example, "--steps", n, "--checkpoint", tmp_path / "a.pt")[0] for n in (25, 60)
    ]
    assert parts[0] + parts[1] == whole and len(whole) == 6
    assert float(whole[-1].split()[-1]) < 0.7 * float(whole[0].split()[-1])


def test_ranks_with_uneven_streams_take_equally_many_steps(tmp_path):
    script = """
import os, sys, torch, dlimp as dl, dlimp.torch
torch.distributed.init_process_group("gloo")
frames = dl.DLataset.from_path(sys.argv[1], seed=0, shard=(int(os.environ["RANK"]), 2)).flatten()
data = dlimp.torch.IterableDataset(frames.batch(2))
for epoch in range(2):
    print([batch["_valid"].sum().item() for batch in data])
"""
    found = on_two_ranks("-c", script, record(tmp_path / "a", [4, 9]))
    assert found == [["[2, 2, 0, 0, 0]"] * 2, ["[2, 2, 2, 2, 1]"] * 2]


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_and_its_wrappers_share_one_place(table, workers):
    plain, loader = loader_of(table), loader_of(table)
    epochs = [seeds(plain) for _ in range(4)]
    assert [seeds(batched(IterableDataset(loader), workers)) for _ in range(2)] == epochs[:2]
    if workers:
        with pytest.raises(ValueError, match="StatefulDataLoader"):
            loader.state_dict()
    assert seeds(loader) == epochs[2]
    lasting = batched(IterableDataset(loader), workers, persistent_workers=bool(workers))
    for epoch in (3, 3, 0):
        loader.set_epoch(epoch)
        assert seeds(lasting) == epochs[epoch]
    endless = loader_of(table, epochs=None)
    wrapped = batched(IterableDataset(endless), workers)
    assert seeds(endless, 2) + seeds(wrapped, 3) == seeds(loader_of(table, epochs=None), 5)


@pytest.mark.filterwarnings("ignore:.*(fork|worker|set_vital)")
@pytest.mark.parametrize(("name", "workers"), [("loader", 0), ("loader", 2), ("tables", 0)])
def test_a_later_epoch_wins_over_torchdatas_state(table, name, workers):
    stateful = needed("torchdata.stateful_dataloader").StatefulDataLoader
    plain = loader_of(table)
    epochs = [seeds(plain) for _ in range(4)]
    run, resumed = (
        batched(IterableDataset(SOURCES[name](table, None)), workers, stateful) for _ in range(2)
    )
    seeds(run, len(epochs[0]))
    resumed.load_state_dict(run.state_dict())
    resumed.dataset.set_epoch(2)
    assert sorted(seeds(resumed)) == sorted(epochs[2]) and seeds(resumed) == epochs[3]
