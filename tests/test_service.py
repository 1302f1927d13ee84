"""A real dispatcher and two worker processes, on loopback."""

import collections
import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import forks
import numpy as np
import pytest
import tensorflow as tf
from factories import (
    assert_same,
    counting,
    firsts,
    numbered_episodes,
    numbered_records,
    table_of,
    without,
    write_records,
    write_with_tfds,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import dlimp as dl
from dlimp import _native
from dlimp import transforms as T
from dlimp._cli import main
from dlimp._tf import lineage
from dlimp._tf.service import network, servers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="loopback servers need Linux")
FILES, PER_FILE = 30, 4
EPISODES = list(range(FILES * PER_FILE))


class Service:
    def __init__(self, folder):
        self.folder, self.processes, self.addresses = folder, {}, {}

    def start(self, name, *arguments):
        """A pipeline learns which worker runs it from the file `name` in its working folder."""
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "name").write_text(name)
        self.processes[name] = forks.start(
            *["-m", "dlimp", "serve", *arguments],
            cwd=self.folder / name,
            env=os.environ | {"PYTHONPATH": str(Path(dl.__file__).parents[1])},
            stdout=subprocess.PIPE,
        )

    def start_worker(self, name, port=0):
        self.start(name, "worker", "--dispatcher", self.address, "--port", str(port))

    def wait_for(self, name):
        _, _, self.addresses[name], reach = self.processes[name].stdout.readline().split(" ", 3)
        assert reach == "(loopback only)\n"
        return self.addresses[name]

    def kill(self, name):
        with self.processes.pop(name) as process:
            process.kill()

    def port(self, name):
        return network.read_address(self.addresses[name])[1]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("service"))
    try:
        service.start("dispatcher", "dispatcher", "--port", "0")
        service.address = service.wait_for("dispatcher")
        for name in "ab":
            service.start_worker(name)
        for name in "ab":
            service.wait_for(name)
        yield service
    finally:
        for name in list(service.processes):
            service.kill(name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    for number in range(FILES):
        ids = range(number * PER_FILE, (number + 1) * PER_FILE)
        write_records(folder / f"{number}.tfrecord", numbered_records(ids))
    return folder


@pytest.fixture(scope="module")
def episodes(folder):
    return dl.DLataset.from_tfrecords(folder, seed=0, num_parallel_reads=2)


@pytest.fixture
def unused_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def signed(dataset):
    return dataset.map(lambda traj: {**traj, "worker": tf.io.read_file("name")})


def until_both_work(iterator):
    taken = []
    for trajectory in iterator:
        taken.append(trajectory)
        if len({t["worker"] for t in taken}) == 2:
            return taken
        # Or else one could finish this small dataset before the other has begun.
        time.sleep(0.1)
    pytest.fail("One worker did everything.")


def test_each_episode_arrives_once_per_epoch_with_a_new_seed(service, folder):
    tf.random.set_seed(0)
    loaded = dl.DLataset.from_tfrecords(folder, seed=0, num_parallel_reads=2)
    distributed, seeds = signed(loaded).distribute(service.address), set()
    for _ in range(2):
        iterator = distributed.iterator(prefetch=0)
        epoch = [*until_both_work(iterator), *iterator]
        assert sorted(t["id"][0] for t in epoch) == EPISODES
        assert all((t["_traj_index"] == t["id"]).all() for t in epoch)
        seeds |= {t["_seed"][0, 0] for t in epoch}
    assert len(seeds) == 2 * len(EPISODES)


def test_a_mixture_of_repeats_and_shards(service, episodes, folder):
    half = dl.DLataset.from_tfrecords(folder, shard=(1, 2), seed=1)
    mixed = dl.DLataset.sample_from_datasets(
        [episodes.repeat(2), half.filter(lambda _: True).repeat(3)]
    )
    arrived = list(mixed.distribute(service.address).iterator())
    assert sorted(t["id"][0] for t in arrived) == sorted(2 * EPISODES + 3 * EPISODES[60:])
    assert len({t["_seed"][0, 0] for t in arrived}) == len(arrived)


STAGES = {
    "shuffle": lambda ds: ds.shuffle(3),
    "repeat": lambda ds: ds.repeat(2),
    "flatten": lambda ds: ds.flatten(num_parallel_calls=1).unflatten(),
    "buckets": lambda ds: ds.bucket_by_sequence_length(
        lambda t: t["_len"][0], [9], [2, 2]
    ).unbatch(),
    "interleave": lambda ds: ds.interleave(dl.DLataset.from_tensors, 2, num_parallel_calls=2),
    "prefetch": lambda ds: ds.prefetch(2),
    "concatenate": lambda ds: ds.concatenate(ds),
    "mix": lambda ds: dl.DLataset.sample_from_datasets([ds, ds], [0.3, 0.7]),
}


@pytest.mark.exhaustive_but("shuffle repeat flatten")
@pytest.mark.parametrize(
    "names",
    [
        "shuffle repeat flatten",
        "repeat buckets shuffle repeat interleave",
        "concatenate prefetch interleave mix flatten",
    ],
)
def test_no_stage_makes_each_worker_read_everything(service, episodes, names):
    dataset = episodes
    for name in names.split():
        dataset = STAGES[name](dataset)
    copies = 2 ** sum(name in ("repeat", "concatenate", "mix") for name in names.split())
    assert sorted(firsts(dataset.distribute(service.address), "id")) == sorted(copies * EPISODES)


def test_workers_give_what_this_process_would(service, builder):
    is_native = _native.reason_unused() is None
    loaded = dl.DLataset.from_rlds(builder, "train[3:20]", seed=0, lazy=is_native)
    names = {number: {"name": f"episode {number}"} for number in range(23)}
    frames = (
        loaded.traj_map(T.attach(names, on="traj_metadata/id"))
        .flatten()
        .subsample(0.7, seed=0)
        .shuffle(10)
        .fetch()
        .frame_map(lambda frame: T.process_images(frame, size=(8, 8)))
    )

    def in_order(dataset):
        elements = [without(frame, "_seed") for frame in dataset.iterator()]
        return sorted(elements, key=lambda frame: (frame["_traj_index"], frame["_frame_index"]))

    distributed = frames.distribute(service.address)
    assert type(distributed) is dl.DLataset and distributed.is_flattened
    assert_same(in_order(distributed), in_order(frames))


def test_workers_make_windows_over_gaps(service, builder):
    def windows(t):
        return T.window(tf.nest.map_structure(lambda v: tf.gather(v, [0, 1, 1]), t), {"action": 1})

    distributed = dl.DLataset.from_rlds(builder, "val").map(windows).distribute(service.address)
    assert sorted(firsts(distributed, "action")) == [[100 + n, 1] for n in range(5)]


def test_encodings_and_references_outlive_the_trip(service, builder):
    distributed = dl.DLataset.from_rlds(builder, lazy=True).distribute(service.address)
    decoded = distributed.fetch().flatten().frame_map(lambda f: T.decode_images(f, ["depth"]))
    frame = next(decoded.iterator())
    (episode,) = numbered_episodes(1, first=int(frame["traj_metadata"]["id"]))
    expected = episode["steps"][frame["_frame_index"]]["observation"]["depth"]
    assert frame["observation"]["depth"].dtype == np.uint16
    assert_same(frame["observation"]["depth"], expected)

    with pytest.raises(ValueError, match=r"cannot save the place in distribute\(\)"):
        decoded.iterator().state_dict()
    with pytest.raises(ValueError, match="distributed already"):
        decoded.distribute(service.address)


def test_damage_on_a_worker_is_named_here(service, tmp_path):
    path = write_records(tmp_path / "cut.tfrecord", numbered_records(range(4)))
    distributed = dl.DLataset.from_tfrecords(path).distribute(service.address)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(tf.errors.OpError, match=r"record 3 of .*cut\.tfrecord"):
        list(distributed)


def test_servers_listen_on_loopback_only(service):
    if not shutil.which("ss"):
        pytest.skip("no ss")
    listing = subprocess.run(["ss", "-ltnp"], capture_output=True, text=True).stdout.splitlines()
    for name, process in service.processes.items():
        (local,) = [line.split()[3] for line in listing if f"pid={process.pid}," in line]
        assert local.endswith(f"%lo:{service.port(name)}")


def test_a_busy_port_is_refused(service, capsys):
    assert main(["serve", "dispatcher", "--port", str(service.port("dispatcher"))]) == 1
    assert "Pass another --port" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_killed_worker_costs_only_the_episodes_that_it_held(service, episodes):
    endless = signed(episodes.repeat()).distribute(service.address).iterator(prefetch=0)
    one_epoch = signed(episodes).distribute(service.address).iterator(prefetch=0)
    until_both_work(endless)
    epoch = until_both_work(one_epoch)

    service.kill("a")
    later = list(itertools.islice(endless, 5 * len(EPISODES)))
    assert {t["worker"] for t in later[-len(EPISODES) :]} == {b"b"}
    assert {t["id"][0] for t in later if t["worker"] == b"b"} == set(EPISODES)
    endless.close()

    service.start_worker("a", service.port("a"))
    service.wait_for("a")
    counts = collections.Counter(t["id"][0] for t in [*epoch, *one_epoch])
    assert max(counts.values()) == 1 and len(counts) < len(EPISODES)
    assert sorted(firsts(episodes.distribute(service.address), "id")) == EPISODES


@pytest.mark.exhaustive
@settings(max_examples=4)
@given(st.integers(0, 2**63), st.booleans(), st.integers(1, 4))
def test_each_pass_of_the_divisible_form_is_whole(folder, seed, shuffle, hosts):
    loaded = dl.DLataset.from_tfrecords(folder, shuffle, 1, seed=seed, shard=(hosts - 1, hosts))
    own = sorted(firsts(loaded))
    ids = firsts(lineage.origins(loaded)[0].build_for_service(2))
    assert sorted(ids) == sorted(2 * own)
    assert (ids == 2 * own) != shuffle


def python_identity(trajectory):
    return tf.numpy_function(lambda x: x, [trajectory["id"]], tf.int64)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda _: dl.DLataset.from_tables(table_of(3)), "from_tables needs. Give each host"),
        (lambda _: counting(3), "from_episodes has none"),
        (lambda ds: ds.tap(), r"tap\(\).*Move that after"),
        (lambda ds: ds.map(python_identity), "its map stage does"),
        (lambda _: dl.DLataset.from_generator(lambda: [1], tf.int64), "from_generator"),
        (lambda ds: ds.take(5), r"take\(\) needs the whole stream"),
        (lambda ds: ds.cache(), r"cache\(\) needs the whole stream"),
        (lambda ds: dl.DLataset.zip(ds, ds), r"zip\(\)"),
    ],
)
def test_stages_are_refused_before_any_contact(episodes, unused_address, change, reason):
    with pytest.raises(ValueError, match=f"cannot be distributed: .*{reason}"):
        change(episodes).distribute(unused_address, timeout=0)


def test_loaders_that_need_python_are_refused(
    builder, folder, tmp_path, unused_address, monkeypatch
):
    monkeypatch.setenv("DLIMP_NATIVE", "0")
    skipping = dl.DLataset.from_tfrecords(folder, on_error="skip")
    array_record = write_with_tfds(
        tmp_path, {"train": numbered_episodes(1)}, file_format="array_record"
    )
    for dataset, reason in [
        (skipping, 'on_error="skip"'),
        (dl.DLataset.range(2).flat_map(lambda _: skipping), "workers run no Python"),
        (dl.DLataset.from_rlds(array_record), "ArrayRecord"),
        (dl.DLataset.from_rlds(builder, lazy=True).fetch(), r"Call fetch\(\) after"),
    ]:
        with pytest.raises(ValueError, match=reason):
            dataset.distribute(unused_address, timeout=0)


def test_a_missing_dispatcher_is_an_error(episodes, unused_address):
    with pytest.raises(ConnectionError, match="No dispatcher answers"):
        episodes.distribute(unused_address, timeout=0)
    with pytest.raises(ValueError, match="HOST:PORT"):
        episodes.distribute("localhost")


def test_a_worker_for_other_machines_must_be_exposed(monkeypatch):
    monkeypatch.setattr(network, "await_dispatcher", lambda *_: pytest.fail("It made contact."))
    with pytest.raises(ValueError, match="Pass --expose"):
        servers.start_worker("elsewhere.invalid:5050", 0, None)


def test_a_decoy_keeps_connections_from_a_starting_server():
    port = network.free_port(0)
    with network._decoy("lo", port) as decoy, socket.socket(decoy.family) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        server.bind(("", port))
        server.listen()
        server.setblocking(False)
        for _ in range(20):
            socket.create_connection(("127.0.0.1", port)).close()
        with pytest.raises(BlockingIOError):
            server.accept()
