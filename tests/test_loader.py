"""The core: `Loader` against TensorFlow's own ops, and as a training loop uses it."""

import io
import itertools
import json
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import tensorflow as tf
from factories import encode, flip_byte, gap, noise
from PIL import Image
from recordings import write_lerobot

import dlimp as dl
from dlimp import transforms as T
from dlimp._base import trees
from dlimp._media import decoding, kernels
from dlimp._media.rendering import renderings

FIXTURES = Path(__file__).parent / "fixtures"
OPS = {
    "random_resized_crop": {"scale": [0.4, 1], "ratio": [0.7, 1.4]},
    "random_brightness": [0.3],
    "random_contrast": [0.5, 1.5],
    "random_saturation": [0.2, 2],
    "random_hue": [0.4],
    "random_flip_left_right": [],
    "random_flip_up_down": [],
    "random_rot90": [],
    "random_rotation": [30],
}
JITTER = dict(itertools.islice(OPS.items(), 5))
READ = {"seed": 3, "window": {"action": range(4), "image": [-1, 0]}, "fill": {"image": ""}}


def record(folder, lengths, width=3, depth=True):
    folder.mkdir()
    for number, length in enumerate(lengths):
        random = np.random.default_rng([width, number])
        state, action = random.normal(size=(2, length, width)).astype("f")
        others = (
            {"depth_image": noise(length, 24, 32, 1, seed=number) * np.uint16(99)} if depth else {}
        )
        image = noise(length, 6, 8, 3, seed=number).repeat(4, 1).repeat(4, 2)
        moving = random.random(length) < 0.7
        np.savez(
            folder / f"{number}.npz",
            state=state,
            action=action,
            image=image,
            moving=moving,
            text=["lift"] * length,
            **others,
        )
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("loader")
    record(root / "arm", [9, 4, 12]), record(root / "hand", [7, 8], width=2, depth=False)
    return root


@pytest.fixture(scope="module")
def table(root):
    return dl.FrameTable.from_path(root / "arm", image_format="raw", keys=["action", "image"])


def assert_equal(found, expected):
    found, expected = (list(batches) for batches in (found, expected))
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (dict(trees.leaves(batch)) for batch in (ours, theirs))
        assert ours.keys() == theirs.keys()
        for path in ours:
            np.testing.assert_array_equal(ours[path], theirs[path], err_msg=str(path), strict=True)


def seeds(batches, count=None):
    return [batch["_seed"].tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize(
    ("stored", "train", "augment"),
    [
        ({}, True, JITTER),
        ({"resize": 20}, True, JITTER),
        ({"resize": 16, "image_format": "raw"}, False, JITTER),
        ({"image_format": "png"}, True, OPS),
    ],
    ids=["in place", "jpeg", "raw", "png"],
)
def test_a_mixture_with_everything_equals_tensorflow(root, stored, train, augment):
    tables = dl.align_datasets(
        [dl.FrameTable.from_path(root / n, **stored) for n in ("arm", "hand")]
    )
    read = {**READ, "weights": [1, 2], "goal": "*image", "where": "moving"}
    read |= {"epochs": 2, "shard": (1, 3), "start": 1}
    recipe = dl.Recipe(
        images={"size": 16, "fit": "pad", "augment": augment},
        relative={"to": {"action": "state"}},
        normalize={"mode": "quantile"},
    ).with_statistics(dl.Loader(tables, 5, **read), ["action", "state"], progress=False)
    frames = dl.DLataset.from_tables(tables, **read)
    batches = frames.frame_map(recipe.train if train else recipe.eval).batch(5)
    # This runs the pipeline as it is written, in TensorFlow's ops.
    expected = list(batches.as_numpy_iterator())
    for workers in (0, 1, 5):
        assert_equal(
            dl.Loader(tables, 5, recipe=recipe, train=train, workers=workers, **read), expected
        )
    theirs = recipe.with_statistics(frames, ["action", "state"], progress=False)
    assert theirs.statistics == recipe.statistics


@hypothesis.given(
    st.lists(st.sampled_from(list(OPS)), max_size=4, unique=True),
    st.sampled_from(["stretch", "pad", "crop"]),
    st.sampled_from(["lanczos3", "bilinear", "lanczos5", "bicubic"]),
    st.sampled_from([("uint8", 3), ("uint8", 1), ("uint8", 4), ("uint16", 1), ("float32", 1)]),
    st.integers(8, 40),
    st.booleans(),
)
def test_every_augmentation_equals_tensorflows(order, fit, method, kind, side, is_native):
    pixels = noise(3, 21, 30, kind[1], seed=side).astype(kind[0]) * (
        1 if kind[0] == "uint8" else 99
    )
    batch = {"image": pixels, "_seed": np.int32([[side, 1], [5, 2**31 - 1], [0, 0]])}
    settings = {"size": side, "fit": fit, "method": method, "augment": {n: OPS[n] for n in order}}
    expected = T.process_images(batch, **settings)["image"].numpy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLIMP_NATIVE", str(int(is_native)))
        (rendering,) = renderings({("image",): pixels}, {}, settings).values()
        found = rendering.apply(pixels, np.int64(batch["_seed"]))
    assert found.dtype == expected.dtype
    is_exact = is_native and not kernels.reason_unused() and method in ("lanczos3", "bilinear")
    assert gap(found, expected) <= (0 if is_exact and kind[0] == "uint8" else 2)


@pytest.mark.parametrize("kind", ["420", "444", "progressive", "grey", "rgba", "palette", "deep"])
def test_images_decode_as_in_tensorflow(kind, kernels):
    image, file = Image.fromarray(noise(5, 7, 3).repeat(7, 0).repeat(5, 1)), io.BytesIO()
    if kind == "deep":
        file.write(tf.io.encode_png(np.asarray(image) * np.uint16(251)).numpy())
    elif kind in ("rgba", "palette"):
        image.convert("RGBA" if kind == "rgba" else "P").save(file, "PNG")
    else:
        options = {"subsampling": 0 if kind == "444" else 2, "progressive": kind == "progressive"}
        (image.convert("L") if kind == "grey" else image).save(file, "JPEG", **options)
    episodes = dl.DLataset.from_episodes([{"image": [file.getvalue(), b"", file.getvalue()]}])
    found = next(iter(dl.Loader(episodes.to_table(), 3, shuffle=False)))["image"]
    dtype, channels = tf.uint16 if kind == "deep" else tf.uint8, 4 if kind == "rgba" else 3
    expected = tf.io.decode_image(file.getvalue(), channels, dtype).numpy()
    np.testing.assert_array_equal(found, [expected, 0 * expected, expected], strict=True)


def test_jpegs_need_no_python(root, monkeypatch):
    table = dl.FrameTable.from_path(root / "arm", resize=20, keys="image")
    if kernels.reason_unused():
        pytest.skip(kernels.reason_unused())
    monkeypatch.setattr(decoding, "decoded", None)
    assert next(iter(dl.Loader(table, 25, seed=0)))["image"].std() > 50


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_video_in_place(tmp_path, version):
    table = dl.FrameTable.from_path(write_lerobot(tmp_path, version, [9, 30]))
    read = {"seed": 0, "epochs": 1, "window": {"observation": [-2, 0]}}
    expected = dl.DLataset.from_tables(table, **read).map(T.decode_images).batch(20)
    assert_equal(dl.Loader(table, 20, workers=3, **read), expected.as_numpy_iterator())


@pytest.mark.parametrize("later", [lambda b: b.take(4), lambda b: b.map(lambda x: {**x, "n": 1})])
def test_a_recipe_in_a_pipeline_runs_on_the_core(table, later, monkeypatch):
    recipe = dl.Recipe(images={"size": 8, "augment": JITTER})
    frames = dl.DLataset.from_tables(table, epochs=2, **READ)
    batches = later(frames.frame_map(recipe.train).prefetch(2).batch(6, drop_remainder=True))
    expected, calls, native = list(batches.as_numpy_iterator()), [], kernels.augment_strings
    monkeypatch.setattr(kernels, "augment_strings", lambda *a: calls.append(1) or native(*a))
    assert_equal(batches.iterator(), expected)
    assert len(calls) == len(expected) or kernels.reason_unused()


def test_each_takes_the_others_state(table):
    loader = dl.Loader(table, 4, recipe=dl.Recipe(), epochs=3, **READ)
    iterator = dl.DLataset.from_tables(table, epochs=3, **READ).batch(4).iterator()
    assert seeds(loader, 3) == seeds(iterator, 3)
    state = json.loads(json.dumps(loader.state_dict()))
    assert state == iterator.state_dict()
    loader.load_state_dict(state)
    assert_equal(loader, iterator)
    # From inside the second run.
    rest = iter(loader)
    next(rest)
    iterator.load_state_dict(loader.state_dict())
    assert_equal(rest, iterator)
    for other, message in [({"seed": 4}, "another seed"), ({"shuffle": False}, "other data")]:
        with pytest.raises(ValueError, match=message):
            dl.Loader(table, 4, **{**READ, **other}).load_state_dict(state)


@pytest.mark.parametrize("version", [1, 2])
def test_what_a_release_stored_resumes(version):
    stored = json.loads((FIXTURES / "batches-v1/batches.json").read_text())
    table = dl.FrameTable.open(FIXTURES / "batches-v1")
    recipe = dl.Recipe(images={"size": (2, 2), "augment": {**JITTER, "augment_order": [*JITTER]}})
    loader = dl.Loader(table, 2, recipe=recipe, seed=0)
    loader.load_state_dict(stored["state"])
    iterator = (
        dl.DLataset.from_tables(table, seed=0, epochs=2).frame_map(recipe.train).batch(2).iterator()
    )
    tf.train.Checkpoint(data=iterator).read(
        FIXTURES / f"batches-v1/iterator-v{version}"
    ).assert_consumed()
    for batches in (loader, iterator):
        for batch, (actions, images) in zip(batches, stored["rest"], strict=False):
            assert batch["action"].tolist() == actions and gap(batch["image"], images) <= 1


@hypothesis.given(st.integers(1, 30), st.lists(st.integers(0, 9), max_size=4), st.integers(0, 3))
def test_an_endless_loader_goes_on_where_it_stopped(table, size, stretches, workers):
    loader, found = dl.Loader(table, size, seed=0, workers=workers), []
    for number, count in enumerate(stretches):
        found += seeds(loader, count)
        loader = pickle.loads(pickle.dumps(loader)) if number % 2 else loader
        loader.set_epoch(number)
    assert found == seeds(dl.Loader(table, size, seed=0, workers=0), len(found))
    with pytest.raises(TypeError, match="endless"):
        len(loader)


def test_memory_is_used_again_only_when_every_view_of_it_is_gone(table):
    def kept(copy):
        batches = itertools.islice(dl.Loader(table, 4, seed=0), 40)
        return [copy(batch["image"][1:, 2]) for number, batch in enumerate(batches) if number % 3]

    np.testing.assert_array_equal(kept(lambda view: view), kept(np.copy))


def test_each_loop_is_the_next_run(table):
    def loader(**options):
        return dl.Loader(table, 5, seed=0, **options)

    whole, runs = seeds(loader(), 20), loader(epochs=1)
    assert len(runs) == 5 and [seeds(runs), seeds(runs, 2), seeds(runs)] == [
        whole[:5],
        whole[5:7],
        whole[10:15],
    ]
    after = runs.state_dict()
    runs.set_epoch(1)
    assert seeds(runs, 2) == whole[5:7]
    within, resumed = runs.state_dict(), loader(epochs=1)
    for state, epoch, expected in [(within, 1, 7), (within, 0, 7), (within, 2, 10), (after, 3, 15)]:
        resumed.load_state_dict(state)
        resumed.set_epoch(epoch)
        assert seeds(resumed) == whole[expected : expected // 5 * 5 + 5]
    assert len(dl.Loader(table, 4, epochs=1, drop_remainder=True)) == 6


def test_a_loop_that_was_overtaken_says_so(table):
    loader = dl.Loader(table, 5, epochs=1)
    first = iter(loader)
    next(first), list(loader)
    with pytest.raises(RuntimeError, match="another loop"):
        list(first)


def test_a_transform_runs_in_the_workers_and_its_error_arrives_in_turn(table):
    def halve(batch):
        if 2 in batch["_traj_index"]:
            raise KeyError("mine")
        return batch["image"] / 2, threading.current_thread().name

    batches = iter(dl.Loader(table, 4, shuffle=False, transform=halve, workers=3))
    assert {next(batches)[1] for _ in range(3)} == {"dlimp-prefetch"}
    with pytest.raises(KeyError, match="mine") as caught:
        next(batches)
    assert "frame 3 of episode 1 of table 0" in caught.value.__notes__[0]
    assert "halve" in [frame.name for frame in traceback.extract_tb(caught.tb)]


def test_faults_name_their_frame_or_file(tmp_path):
    good = encode(noise(16, 16, 3), "JPEG")
    episodes = [
        {"image": [good] * 3, "action": np.ones(3)},
        {"image": [good, good[:-99]], "action": [1, np.nan]},
    ]
    table = dl.DLataset.from_episodes(
        [{**e, "action": np.float32(e["action"])} for e in episodes]
    ).to_table()
    with pytest.raises(ValueError, match="'image' has no usable image in frame 1 of episode 1"):
        list(dl.Loader(table, 2, epochs=1))
    statistics = dl.compute_statistics(
        table.map(lambda e: None if e["_traj_index"][0] else e), progress=False
    )
    batches = iter(
        dl.Loader(table, 1, shuffle=False, recipe=dl.Recipe(normalize={}, statistics=statistics))
    )
    assert len(seeds(batches, 4)) == 4
    with pytest.raises(ValueError, match="NaN or infinity in episode 1"):
        next(batches)

    table = dl.FrameTable.from_path(
        record(tmp_path / "a", [3]), resize=8, keys="image", cache_dir=tmp_path
    )
    (file,) = tmp_path.rglob("*.images")
    flip_byte(file, 700)
    with pytest.raises(OSError, match=f"{file} is damaged"):
        list(dl.Loader(table, 3, epochs=1))


def test_images_of_several_sizes_need_a_size(root):
    tables = [dl.FrameTable.from_path(root / "arm", resize=side, keys="image") for side in (8, 12)]
    with pytest.raises(ValueError, match="Give them one size"):
        next(iter(dl.Loader(tables, 8)))
    batch = next(
        iter(dl.Loader(tables, 8, recipe=dl.Recipe(images={"size": 4, "match": ["ima*"]})))
    )
    assert batch["image"].shape == (8, 4, 4, 3)


def test_batches_go_to_devices(table):
    sharding = jax.sharding.NamedSharding(
        jax.make_mesh((4,), ("b",)), jax.sharding.PartitionSpec("b")
    )
    loader = dl.Loader(table, 8, seed=0, epochs=1, sharding=sharding)
    found = list(loader)
    assert found[0]["image"].sharding == sharding and found[-1]["_valid"].tolist() == [1] + [0] * 7
    assert seeds(found[:3]) == seeds(dl.Loader(table, 8, seed=0), 3)
    assert loader.wait_seconds > 0


def test_closing_or_dropping_ends_the_threads(table):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "dlimp-prefetch"}

    before = threads()
    with dl.Loader(table, 4, seed=0, workers=4) as loader:
        found = seeds(loader, 2)
        assert threads() - before
    assert not threads() - before
    assert found + seeds(loader, 2) == seeds(dl.Loader(table, 4, seed=0), 4)
    del loader
    assert not threads() - before


def test_ctrl_c_ends_a_process_whose_transform_is_stuck(root):
    script = """
import signal, sys, threading, dlimp as dl
# A job in the background of a shell would ignore it.
signal.signal(signal.SIGINT, signal.default_int_handler)
def stuck(batch):
    print("stuck", flush=True)
    threading.Event().wait(120)
next(iter(dl.Loader(dl.FrameTable.from_path(sys.argv[1]), 2, transform=stuck)))
"""
    command = [sys.executable, "-c", script, root / "hand"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"stuck")
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"windows": {}}, TypeError, "Loader.*windows"),
        ({"recipe": print}, TypeError, "as transform="),
        ({"workers": -1}, ValueError, "workers must be"),
        ({"window": {"action": [0, 1]}, "fill": [0, 1]}, ValueError, "has 2 fills"),
        ({"recipe": dl.Recipe(images={"match": "*wrist*"})}, ValueError, "fits no image"),
        (
            {"recipe": dl.Recipe(images={"augment": {"random_hue": [0.1], "blur": []}})},
            ValueError,
            "'blur'",
        ),
    ],
)
def test_mistakes(table, options, error, message):
    with pytest.raises(error, match=message):
        dl.Loader(table, 4, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_fault_in_every_batch_ends_an_endless_loop(table, workers):
    with pytest.raises(ValueError, match="statistics"):
        next(iter(dl.Loader(table, 4, recipe=dl.Recipe(normalize={}), workers=workers)))


def test_closing_ends_an_endless_loop(table):
    batches = iter(loader := dl.Loader(table, 4))
    next(batches), loader.close()
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)


def test_a_map_cannot_reverse_only_the_images(table):
    with pytest.raises(ValueError, match=r"'image' would run backwards.*bgr="):
        table.map(lambda e: {**e, "image": e["image"][..., ::-1]})
    backwards = table.map(lambda e: {key: value[::-1] for key, value in e.items()})
    np.testing.assert_equal(backwards[0], table[8])


def test_strings_do_not_count_towards_the_size_of_a_gather(root):
    """The release's states of filtered tables hold that size."""
    table = dl.FrameTable.from_path(root / "arm", keys=["action", "text"])
    # The action, dlimp's five keys, and three episodes' "lift" over 25 frames.
    assert dl.Loader(table, 1)._sampling.spec.bytes_per_frame() == 12 + 28 + 0


def test_threads_may_load_the_kernels_at_once():
    script = """
import threading
from dlimp._media import kernels
from PIL import Image
def load():
    for _ in range(20_000 * bool(library := kernels._loaded())):
        library.use_libjpeg(Image.core.__file__.encode())
threads = [threading.Thread(target=load) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
