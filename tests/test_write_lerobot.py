"""Writing LeRobot, read back with dlimp, pyarrow and PyAV. LeRobot itself is in scripts/."""

import base64
import contextlib
import functools
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from factories import encode, firsts, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from recordings import (
    CAMERA,
    convert,
    decoded,
    frame_numbers,
    psnr,
    write_clip,
    write_deep_clip,
    write_lerobot,
    write_numbered_clip,
)
from toy_episodes import calls, files_in, logged, picture, recording

import dlimp as dl
from dlimp._base import storage
from dlimp._cli import main
from dlimp._media import encoders
from dlimp.transforms import flatten_dict

FIXTURES = Path(__file__).parent / "fixtures"
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
both_versions = pytest.mark.parametrize("version", ["3.0", "2.1"])


def write(episodes, path, **options):
    defaults = {"fps": 10, "workers": 0, "progress": False}
    return Path(dl.write_lerobot(episodes, path, **defaults | options))


def read(root, split="train"):
    episodes = dl.DLataset.from_path(root, split, shuffle=False).as_numpy_iterator()
    return list(map(flatten_dict, episodes))


def meta(root, name):
    return json.loads((root / "meta" / f"{name}.json").read_text())


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def rows(root):
    return pa.concat_tables(map(pq.read_table, sorted(root.glob("data/*/*.parquet"))))


def frames_in(path):
    with av.open(str(path)) as container:
        return [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]


def labelled(**values):
    return {"language_instruction": "go", **values}


@both_versions
@pytest.mark.parametrize("codec", ["av1", "h264"])
def test_keys_come_back(tmp_path, version, codec):
    names = {"observation/state": ["x", "y", "z"]}
    options = {"version": version, "video_codec": codec, "crf": 15, "shard_episodes": 3}
    root = write(map(recording, range(5)), tmp_path, robot_type="arm", names=names, **options)
    episodes = read(root)
    assert len(episodes) == 5
    for number, ours in enumerate(episodes):
        given = flatten_dict(recording(number))
        for key in ("action", "observation/state"):
            np.testing.assert_array_equal(ours[key], given[key], strict=True)
        assert set(ours["language_instruction"]) == {f"größe {number}".encode()}
        assert set(ours["traj_metadata/id"]) == set(ours["episode_index"]) == {number}
        assert psnr(decoded(ours["observation/image"]), given["observation/image"]) > 31
    about = dl.describe(root)
    assert (about["fps"], about["robot_type"], about["names"]) == (10, "arm", names)
    assert not [path for path in root.iterdir() if path.name.startswith(".")]


@settings(max_examples=8)
@given(
    values=arrays.arrays(
        st.sampled_from(["bool", "int8", "uint16", "uint64", "float16", "float32", "float64"]),
        arrays.array_shapes(max_dims=3, max_side=3),
        elements={"min_value": 0, "max_value": 1},
    ),
    version=st.sampled_from(["3.0", "2.1"]),
)
def test_numbers_keep_their_dtype_and_shape(tmp_path_factory, values, version):
    episode = labelled(a={"b": values}, traj_metadata={"c.d": values}, gain=0.5)
    [ours] = read(write([episode], tmp_path_factory.mktemp("out"), version=version))
    np.testing.assert_array_equal(ours["a/b"], values, strict=True)
    np.testing.assert_array_equal(ours["traj_metadata/c.d"][0], values, strict=True)
    assert ours["gain"].tolist() == [0.5] * len(values)


def test_packed_files_hold_each_frame_at_its_time(tmp_path):
    root = write(map(recording, range(5)), tmp_path, shard_episodes=2, crf=10)
    listed = pq.read_table(root / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
    table, camera = rows(root), "videos/observation.image"
    assert table["index"].to_pylist() == list(range(14))
    assert [row["data/file_index"] for row in listed] == [0, 0, 1, 1, 2]
    for number, row in enumerate(listed):
        own = table[row["dataset_from_index"] : row["dataset_to_index"]]
        assert set(own["episode_index"].to_pylist()) == {number} and len(own) == row["length"]
        frames = frames_in(root / f"{camera}/chunk-000/file-{row[f'{camera}/file_index']:03d}.mp4")
        assert np.allclose([time for time, _ in frames], np.arange(len(frames)) / 10, atol=1e-6)
        times = row[f"{camera}/from_timestamp"] + own["timestamp"].to_numpy()
        pixels = [frames[round(time * 10)][1] for time in times]
        assert psnr(pixels, recording(number)["observation"]["image"]) > 32


def test_no_video_grows_too_long_for_float32_times(tmp_path):
    episodes = [labelled(image=np.zeros((400, 16, 16, 3), np.uint8))] * 3
    root = write(episodes, tmp_path, fps=1, video_codec="h264")
    assert [len(frames_in(path)) for path in sorted(root.rglob("*.mp4"))] == [800, 400]


def test_pixels_reach_the_encoder_as_they_are(tmp_path):
    """PyAV at LeRobot's settings gives the same frames, which no JPEG on the way would."""
    pixels, path = noise(4, 64, 96, 3), tmp_path / "plain.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libsvtav1", 10, {"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width, stream.pix_fmt = 64, 96, "yuv420p"
        encoders.start_encoder(stream)
        for frame in [*(av.VideoFrame.from_ndarray(one, "rgb24") for one in pixels), None]:
            container.mux(stream.encode(frame))
    episode = labelled(array=pixels, pngs=list(map(encode, pixels)))
    [ours] = read(write([episode], tmp_path / "out"))
    for key in ("array", "pngs"):
        np.testing.assert_array_equal(decoded(ours[key]), [f for _, f in frames_in(path)])


def like_the_sample(count):
    camera, state = np.stack([picture(64, 64)] * 3), np.zeros((3, 7), np.float32)
    observation = {"state": state, "images": {"top": camera, "wrist": camera}}
    return [labelled(action=state, observation=observation)] * count


def test_the_layout_of_3_is_that_of_the_sample(tmp_path, real_data):
    theirs, names = real_data / "raw/lerobot_v3", list("abcdefg")
    names = {"action": names, "observation.state": names}
    ours = write(like_the_sample(8), tmp_path, fps=30, names=names)
    assert files_in(ours).keys() - {"meta/dlimp.json"} == files_in(theirs).keys()
    for path in theirs.rglob("*.parquet"):
        schemas = [pq.read_schema(root / path.relative_to(theirs)) for root in (ours, theirs)]
        types = [{f.name: str(f.type).removeprefix("large_") for f in s} for s in schemas]
        assert types[0] == types[1]
    pandas = pq.read_schema(ours / "meta/tasks.parquet").pandas_metadata
    assert pandas["index_columns"] == ["task"]
    expected = re.sub(r"\b(480|640)\b", "64", (theirs / "meta/info.json").read_text())
    expected = json.loads(expected) | {"total_frames": 24, "total_tasks": 1}
    for camera in ("top", "wrist"):
        for unused in ("fast_decode", "video_backend", "extra_options"):
            del expected["features"][f"observation.images.{camera}"]["info"][f"video.{unused}"]
    assert meta(ours, "info") == expected
    shapes = [
        {key: np.shape(value) for key, value in flatten_dict(meta(root, "stats")).items()}
        for root in (ours, theirs)
    ]
    assert shapes[0] == shapes[1]


def test_the_layout_of_2_is_that_of_the_sample(tmp_path, real_data):
    theirs = real_data / "raw/lerobot_v21"
    episode = labelled(video={"ego_view": np.stack([picture()] * 3)}, action=np.zeros((3, 7)))
    ours = write([episode] * 4, tmp_path, version="2.1", fps=30)
    others = {"LICENSE", "meta/modality.json", "meta/stats_gr00t.json"}
    assert files_in(ours).keys() - {"meta/dlimp.json"} == files_in(theirs).keys() - others
    info, expected = meta(ours, "info"), meta(theirs, "info")
    assert info.keys() == expected.keys() and info["total_videos"] == 4
    for key in ("codebase_version", "data_path", "video_path", "splits", "total_chunks"):
        assert info[key] == expected[key]
    cameras = [one["features"]["video.ego_view"]["info"] for one in (info, expected)]
    assert cameras[0].keys() >= cameras[1].keys()
    for name in ("tasks", "episodes", "episodes_stats"):
        first, sample = (lines(root / f"meta/{name}.jsonl")[0] for root in (ours, theirs))
        assert first.keys() == sample.keys() - {"task_data"}
    assert first["stats"]["action"].keys() >= sample["stats"]["action.joints"].keys()


@both_versions
def test_statistics_are_those_of_all_steps(tmp_path, version):
    """Episodes lie far apart, so that no mean of their own quantiles would do."""
    random = np.random.default_rng(0)
    episodes = [
        labelled(x=random.normal(10**n, 1, (5 + 9 * n, 2)), image=noise(5 + 9 * n, 16, 16, 3) >> n)
        for n in range(3)
    ]
    episodes[1]["x"][2, 0] = np.nan
    root = write(episodes, tmp_path, version=version, shard_episodes=2)
    stats = meta(root, "stats")
    x, pixels = (np.concatenate([one[key] for one in episodes]) for key in ("x", "image"))
    figures = {"min": np.nanmin, "max": np.nanmax, "mean": np.nanmean, "std": np.nanstd}
    figures |= {name: functools.partial(np.nanquantile, q=q) for name, q in QUANTILES.items()}
    for name, figure in figures.items():
        np.testing.assert_allclose(stats["x"][name], figure(x, axis=0))
        expected = figure(pixels.reshape(-1, 3), axis=0)[:, None, None] / 255
        np.testing.assert_allclose(stats["image"][name], expected, atol=1 / 255)
    assert stats["x"].get("count") == ([42] if version == "3.0" else None) and stats["index"][
        "max"
    ] == [41]
    if version == "2.1":
        own = lines(root / "meta/episodes_stats.jsonl")[2]["stats"]["x"]["q90"]
    else:
        own = pq.read_table(next(root.glob("meta/episodes/*/*")))["stats/x/q90"][2].as_py()
    np.testing.assert_allclose(own, np.quantile(episodes[2]["x"], 0.9, axis=0))


def test_depth_and_masks_lose_nothing(tmp_path):
    random = np.random.default_rng(0)
    exact = {
        "depth": random.integers(0, 2**16, (3, 16, 16), np.uint16),
        "mask": noise(3, 16, 16, 3),
        "grey": noise(3, 16, 16, 1),
    }
    metres = random.random((3, 16, 16), np.float32)
    root = write([labelled(**exact, far_depth=metres)], tmp_path)
    for key, values in (exact | {"far_depth": metres}).items():
        cells = [cell["bytes"] for cell in rows(root)[key].to_pylist()]
        np.testing.assert_array_equal(decoded(cells), np.squeeze(values))
    with pytest.warns(UserWarning, match="whole millimetres"):
        [ours] = read(root)
    np.testing.assert_array_equal(decoded(ours["depth"]), exact["depth"])
    np.testing.assert_array_equal(decoded(ours["far_depth"]), np.rint(metres * 1000.0))
    features, stats = meta(root, "info")["features"], meta(root, "stats")
    assert features["depth"]["info"] == {"is_depth_map": True, "depth_unit": "mm"}
    assert stats["depth"]["max"] == [[[exact["depth"].max()]]]
    assert np.allclose(stats["far_depth"]["mean"], metres.mean(), atol=1e-3)


@pytest.mark.parametrize("image_format", ["png", "jpeg", "video"])
def test_images_are_resized_in_any_format(tmp_path, image_format):
    pixels = np.stack([picture(64, 96)] * 2)
    root = write([labelled(image=pixels)], tmp_path, image_format=image_format, resize=(32, 48))
    expected = np.stack([Image.fromarray(p).resize((48, 32), Image.LANCZOS) for p in pixels])
    assert psnr(decoded(read(root)[0]["image"]), expected) > (45 if image_format == "png" else 28)
    assert (meta(root, "info")["video_path"] is None) == (image_format != "video")


@both_versions
def test_text_and_bytes_come_back(tmp_path, version):
    message = {"role": "user", "content": "hi", "style": None, "camera": None, "tool_calls": ["1"]}
    episodes = [
        {
            "language_instruction": ["reach", 'say "ü"\n', "reach"],
            "blob": [b"a", blob, b""],
            "note": "plain",
            "language_events": [json.dumps([message]), "[]", "[]"],
        }
        for blob in (b"text", b"\xff\0")
    ]
    root = write(episodes, tmp_path, version=version)
    for given_one, ours in zip(episodes, read(root), strict=True):
        assert ours["blob"].tolist() == given_one["blob"] and ours["note"][2] == b"plain"
        for key in ("language_instruction", "language_events"):
            assert [text.decode() for text in ours[key]] == given_one[key]
    table = rows(root)
    assert table["task_index"].to_pylist() == [0, 1, 0] * 2
    events = table["language_events"][0].as_py()
    assert (events if version == "3.0" else json.loads(events)) == [message]
    assert base64.b64decode(table["blob"][4].as_py()) == b"\xff\0"


@pytest.mark.parametrize("image_format", ["video", "png"])
def test_missing_frames_are_black_with_a_warning(tmp_path, image_format):
    frame = encode(picture())
    episodes = [labelled(x=[1, 2], image=one) for one in ("", [frame, frame], [b"", frame])]
    with pytest.warns(UserWarning, match=r"those of \['image'\] are black"):
        root = write(episodes, tmp_path, image_format=image_format)
    is_black = [(decoded(one["image"]).mean((1, 2, 3)) < 3).tolist() for one in read(root)]
    assert is_black == [[True, True], [False, False], [True, False]]


@pytest.mark.parametrize(
    ("values", "warning", "key", "expected"),
    [
        ({"x": [1, 2]}, "task is empty", "language_instruction", [b"", b""]),
        (
            labelled(timestamp=[7.5, 9.0]),
            "stored as 'source_timestamp'",
            "source_timestamp",
            [7.5, 9],
        ),
        (
            labelled(timestamp=[7.5, 9.0], frame_index=[3, 4], episode_index=[8, 8]),
            "timestamps become steps of 1/10 s",
            "frame_index",
            [0, 1],
        ),
        (labelled(tags=np.array([["a", "b"]])), "as a JSON list", "tags", [b'["a", "b"]']),
        (labelled(image_shift=[1, 2]), "no statistics", "image_shift", [1, 2]),
        (labelled(task=[1, 2]), "hides", "task", [1, 2]),
    ],
)
def test_what_changes_is_said(tmp_path, values, warning, key, expected):
    with pytest.warns(UserWarning, match=warning):
        root = write([values], tmp_path)
    assert read(root)[0][key].tolist() == expected


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({}, {"fps": 29.97}, "fps must be a whole number"),
        ({}, {"fps": None}, "fps must be a whole number"),
        ({}, {"version": "2.0"}, "version must be one of"),
        ({}, {"video_codec": "gif"}, "video_codec must be one of"),
        ({}, {"crf": 60, "video_codec": "h264"}, "crf must be a whole number from 1 to 51"),
        ({}, {"names": {"x": "ab"}}, "names takes"),
        ({}, {"names": {"y": ["a"]}}, "'y' is no key with numbers"),
        ({}, {"names": {"x": ["a", "b", "c"]}}, "but 3 names"),
        ({"a.b": [1, 2], "a": {"b": [1, 2]}}, {}, "Episode 0: Key 'a.b' collides"),
        ({"y": np.zeros((2, 0))}, {}, "'y' is empty"),
        ({"y": np.zeros((2,) * 7)}, {}, "more than LeRobot's 5 axes"),
        ({"language_instruction": [1, 2]}, {}, "must be one UTF-8 text"),
        ({"language_events": "plain"}, {}, "lists of messages"),
        ({"..": noise(2, 16, 16, 3)}, {}, "no plain path"),
        ({"y": noise(2, 17, 17, 3)}, {"video_codec": "h264"}, "'y'.*cannot encode 17x17"),
        ({"y": [encode(picture()), encode(picture(8))]}, {}, "'y'.*at step 1"),
        ({"y": [encode(picture()), encode(picture())[:60]]}, {}, "no usable image at step 1"),
    ],
)
def test_what_cannot_be_held_is_refused(tmp_path, values, options, message):
    with pytest.raises(ValueError, match=message):
        write([labelled(x=np.zeros((2, 2))) | values], tmp_path, **options)
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith(".")]


def test_the_files_are_the_same_for_any_workers_and_after_a_stop(tmp_path):
    options = {"shard_episodes": 2, "load": recording}
    expected = files_in(write(range(7), tmp_path / "plain", **options))
    assert files_in(write(range(7), tmp_path / "processes", **options, workers=2)) == expected
    threads = write(map(recording, range(7)), tmp_path / "threads", shard_episodes=2, workers=2)
    assert files_in(threads) == expected

    out, log = tmp_path / "stopped", tmp_path / "log"
    with pytest.raises(ValueError, match="Episode 5"):
        write(range(7), out, shard_episodes=2, load=lambda n: recording(n) if n != 5 else None)
    with pytest.raises(FileNotFoundError, match="has not finished"):
        dl.DLataset.from_path(out)
    write(range(7), out, shard_episodes=2, load=functools.partial(logged, log))
    assert calls(log)[0] == [0, 4, 5, 6] and files_in(out) == expected


@pytest.mark.exhaustive
def test_beam_writes_the_same_files(tmp_path):
    expected = files_in(write(range(3), tmp_path / "local", load=recording))
    beam = write(range(3), tmp_path / "beam", load=recording, runner="DirectRunner")
    assert files_in(beam) == expected


def test_a_stop_while_publishing_leaves_old_data_or_none_and_resumes(tmp_path):
    new = functools.partial(write, [recording(0)], video_codec="h264")
    expected = files_in(new(tmp_path / "clean"))
    old = files_in(write([recording(9)], tmp_path / "old", version="2.1"))
    for stop in itertools.count():
        out, steps = shutil.copytree(tmp_path / "old", tmp_path / str(stop)), itertools.count()

        def stopping(fn, *args, steps=steps, stop=stop, **kwargs):
            if next(steps) >= stop:
                raise KeyboardInterrupt
            return fn(*args, **kwargs)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("rename", "remove", "rmtree"):
                stopped = functools.partial(stopping, getattr(storage._LOCAL, name))
                patch.setattr(storage._LOCAL, name, stopped)
            new(out, overwrite=True)
            break
        visible = {name: data for name, data in files_in(out).items() if name[0] != "."}
        assert visible in (old, expected) or "meta/info.json" not in visible
        new(out, overwrite="meta/info.json" in visible)
        assert files_in(out) == expected, stop
    assert stop > 20


def test_overwriting_must_be_asked_for_and_spares_other_files(tmp_path):
    write(map(recording, range(3)), tmp_path, shard_episodes=1)
    (tmp_path / "README.md").write_text("ours")
    with pytest.raises(FileExistsError, match="already exists"):
        write([recording(5)], tmp_path)
    write([labelled(x=[1, 2])], tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "data", "meta"]
    assert len(rows(tmp_path)) == 2 and "traj_metadata/id" not in read(tmp_path)[0]


def test_skipped_episodes_leave_no_gap_in_the_numbers(tmp_path):
    episodes = [recording(0), {"action": [1]}, recording(2)]
    with pytest.warns(UserWarning, match=r"Skipped 1 episode.*meta/dlimp.json"):
        root = write(episodes, tmp_path, on_error="skip")
    dataset = dl.DLataset.from_path(root, shuffle=False)
    assert firsts(dataset, "episode_index") == [0, 1]
    assert [skip["episode"] for skip in meta(root, "dlimp")["skipped"]] == [1]


def test_a_loaded_dataset_is_written_to_a_url(tmp_path):
    first = write(map(recording, range(2)), tmp_path / "first", image_format="png")
    url = f"ram://{tmp_path.name}"
    for overwrite in (False, True):
        episodes = dl.DLataset.from_path(first, shuffle=False, lazy=True)
        dl.write_lerobot(episodes, url, fps=10, image_format="png", overwrite=overwrite)
    for name, contents in files_in(first).items():
        assert tf.io.gfile.GFile(f"{url}/{name}", "rb").read() == contents, name


def test_version_1_of_its_own_files_still_reads(tmp_path):
    """The draft holds episodes 0 and 1 of the dataset, and is started over."""

    def load(number):
        pixels = np.full((2, 16, 16, 3), 50 * number, np.uint8)
        return labelled(x=[[number], [7]], depth=pixels[..., 0], traj_metadata={"id": number})

    shutil.copytree(FIXTURES / "lerobot-v1/draft", tmp_path / ".dlimp-unfinished-train")
    write(range(3), tmp_path, load=load, shard_episodes=1)
    for root in (tmp_path, FIXTURES / "lerobot-v1/dataset"):
        found = [(one["x"].tolist(), one["traj_metadata/id"][0]) for one in read(root)]
        assert found == [([[n], [7]], n) for n in range(3)]


def to_lerobot(source, output, *flags, kind="auto"):
    assert convert(kind, source, output, "--format", "lerobot", *flags) == 0
    return output


def packets_in(root):
    found = []
    for path in sorted(root.rglob("*.mp4")):
        with av.open(str(path)) as container:
            found += [bytes(packet) for packet in container.demux(video=0) if packet.size]
    return found


@pytest.mark.exhaustive_but("libsvtav1-3.0")
@both_versions
@pytest.mark.parametrize("codec", ["libsvtav1", "libx264"])
def test_unchanged_video_is_copied(tmp_path, version, codec):
    """In 3.0 the episodes share a file and begin between keyframes. H.264 has B-frames."""
    source = write_lerobot(tmp_path / "in", f"v{version}", [7, 6, 9, 4], codec)
    flags = ["--exclude", 1, "--rename", "observation/images=cameras", "--instruction", "go"]
    out = to_lerobot(source, tmp_path / "out", "--lerobot-version", version, *flags)
    assert set(packets_in(out)) <= set(packets_in(source))
    for ours, theirs in zip(read(out), [read(source)[n] for n in (0, 2, 3)], strict=True):
        assert ours["cameras/top"].tolist() == theirs["observation/images/top"].tolist()
        np.testing.assert_array_equal(ours["action"], theirs["action"], strict=True)
    assert rows(out)["index"].to_pylist() == list(range(20))
    assert meta(out, "info")["codebase_version"] == f"v{version}"


@pytest.mark.parametrize(
    ("flags", "codec"),
    [
        (["--flip", "vertical"], "h264"),
        (["--resize", 32], "h264"),
        (["--crf", 20], "h264"),
        (["--video-codec", "av1"], "av1"),
    ],
)
def test_changed_video_is_encoded_again(tmp_path, flags, codec):
    source = write_lerobot(tmp_path / "in", "v2.1", [3, 4])
    out = to_lerobot(source, tmp_path / "out", *flags)
    assert not set(packets_in(out)) & set(packets_in(source))
    assert frame_numbers(read(out)[1]["observation/images/top"]) == [3, 4, 5, 6]
    assert meta(out, "info")["features"]["observation.images.top"]["info"]["video.codec"] == codec


def test_merged_inputs_get_one_codec(tmp_path, capsys):
    sources = [write_lerobot(tmp_path / c, "v3.0", [4], c) for c in ("libx264", "libsvtav1")]
    flags = ["--format=lerobot", "--workers=0"]
    assert main(["convert", "auto", *map(str, [*sources, tmp_path / "out"]), *flags]) == 0
    assert "encoded again, from av1 to h264" in capsys.readouterr().err
    assert set(packets_in(sources[0])) < set(packets_in(tmp_path / "out"))
    assert [frame_numbers(e["observation/images/top"]) for e in read(tmp_path / "out")] == [
        [0, 1, 2, 3]
    ] * 2


@pytest.mark.parametrize("way", ["arrays", "trimmed arrays", "JPEGs", "video"])
def test_edited_frames_reach_the_encoder_as_pixels(tmp_path, way):
    pixels, flags = noise(4, 64, 96, 3), ["--fps", 10, "--rotate", 90, "--bgr", "*"]
    if way == "JPEGs":
        episode = {"image": [encode(frame, "JPEG") for frame in pixels]}
        source = dl.write_tfrecords([episode], tmp_path / "in", progress=False)
        pixels = decoded(episode["image"])
    elif way == "video":
        source = write_clip(tmp_path / "in.mp4", pixels)
        pixels = np.stack([frame for _, frame in frames_in(source)])
    else:
        np.savez(source := tmp_path / "in.npz", image=pixels, action=np.zeros(3))
        flags += ["--last-action", "zero" if way == "arrays" else "drop"]
        pixels = pixels if way == "arrays" else pixels[:3]
    expected = write([labelled(image=np.rot90(pixels, -1, (1, 2))[..., ::-1])], tmp_path / "plain")
    assert packets_in(to_lerobot(source, tmp_path / "out", *flags)) == packets_in(expected)


def test_depth_video_is_copied_with_its_scale(tmp_path):
    source = write_lerobot(tmp_path / "in", "v2.1", [3])
    write_deep_clip(next(source.rglob("*.mp4")), [np.full((64, 64), 900 * n) for n in (1, 2, 3)])
    info = meta(source, "info")
    info["features"][CAMERA]["info"] = {"is_depth_map": True, "video.depth_max": 4.0}
    (source / "meta/info.json").write_text(json.dumps(info))
    out, key = to_lerobot(source, tmp_path / "out"), "observation/images/top"
    assert packets_in(out) == packets_in(source)
    assert read(out)[0][key].tolist() == read(source)[0][key].tolist()


def test_the_rate_comes_from_the_input_or_the_flag(tmp_path, capsys):
    np.savez(source := tmp_path / "in.npz", action=np.zeros(3), language_instruction="go")
    for flags, message in [([], "Pass --fps"), (["--fps", 12.5], "whole frame rate, not 12.5")]:
        assert convert("auto", source, tmp_path / "out", "--format", "lerobot", *flags) == 1
        assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert meta(to_lerobot(source, tmp_path / "out", "--fps", 29.97), "info")["fps"] == 30
    assert "29.97 is recorded as 30" in capsys.readouterr().err
    clip = write_numbered_clip(tmp_path / "in.mp4", range(3))
    assert meta(to_lerobot(clip, tmp_path / "film", "--instruction", "go"), "info")["fps"] == 10
    assert convert("auto", source, tmp_path / "other", "--crf", 9) == 1
    assert "--crf is only for --format lerobot" in capsys.readouterr().err


def test_a_conversion_in_processes_resumes_to_the_same_files(tmp_path):
    source, flags = write_lerobot(tmp_path / "in", "v2.1", [3, 4, 5]), ["--shard-size", 1]
    expected = files_in(to_lerobot(source, tmp_path / "whole", *flags))
    table = source / "rows/1/02.parquet"
    contents = table.read_bytes()
    table.write_bytes(b"broken")
    assert convert("auto", source, tmp_path / "out", "--format", "lerobot", *flags) == 1
    assert len([*(tmp_path / "out").rglob("*.shard")]) == 2
    table.write_bytes(contents)
    assert files_in(to_lerobot(source, tmp_path / "out", *flags, "--workers", 2)) == expected


def test_the_sample_comes_out_with_its_values_and_description(tmp_path, real_data):
    source = real_data / "raw/lerobot_v3"
    out = to_lerobot(source, tmp_path)
    assert packets_in(out) == packets_in(source)
    assert rows(out).select(rows(source).column_names).to_pylist() == rows(source).to_pylist()
    for name, theirs in meta(source, "info")["features"].items():
        theirs.get("info", {}).pop("video.video_backend", None)
        assert meta(out, "info")["features"][name] == theirs
    for name in ("mean", "min", "max"):
        for key, ours in meta(out, "stats").items():
            np.testing.assert_allclose(ours[name], meta(source, "stats")[key][name], 1e-5, 0.02)


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
def test_encoding_makes_no_thread_real_time():
    policies = set()

    def frames():
        for _ in range(3):
            yield np.zeros((64, 64, 3), np.uint8)
            policies.update(os.sched_getscheduler(int(t)) for t in os.listdir("/proc/self/task"))

    before = os.sched_getscheduler(0)
    encoders.encode(frames(), (64, 64), 10, "av1", 30)
    assert os.SCHED_FIFO not in policies and os.sched_getscheduler(0) == before
