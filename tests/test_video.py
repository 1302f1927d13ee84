"""Frames that are read in place: from their packets, in any order, and with honest errors."""

import contextlib
import itertools
import os
import shutil
import warnings

import av
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import CAMERA, FPS, decoded, frame_numbers, write_clip, write_lerobot
from recordings import write_numbered_clip as write_numbered

import dlimp as dl
from dlimp import transforms as T
from dlimp._media import clips, decoders, encoders, packets

X265 = "log-level=none:keyint=9:bframes=3"
CODECS = {
    "av1.mp4": ("libsvtav1", "yuv420p", {"g": "2", "preset": "12"}),
    "av1 far keyframes.mp4": ("libsvtav1", "yuv420p10le", {"g": "17", "preset": "12"}),
    "h264.mp4": ("libx264", "yuv420p", {"x264-params": "keyint=12:bframes=3:b-adapt=0"}),
    "h264 open.mp4": ("libx264", "yuv444p", {"x264-params": "keyint=8:open-gop=1:b-adapt=0"}),
    "h264 refresh.mp4": ("libx264", "yuv420p", {"x264-params": "keyint=8:intra-refresh=1"}),
    "hevc open.mp4": ("libx265", "yuv420p", {"x265-params": f"{X265}:b-adapt=0"}),
    "hevc grey.mp4": ("libx265", "gray12le", {"x265-params": X265}),
    "h264.mkv": ("libx264", "yuv420p", {"g": "7"}),
    "vp9.webm": ("libvpx-vp9", "yuv420p", {"g": "7"}),
}
COUNT = 40
pytestmark = pytest.mark.filterwarnings("ignore:dlimp.*keyframes")


def write_moving(path, codec, pix_fmt, options, seed=0, sound=False, **tags):
    texture = np.random.default_rng(seed).integers(0, 256, (24, 80, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = 96, 128, pix_fmt
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        encoders.start_encoder(stream)
        for step in range(COUNT):
            pixels = np.ascontiguousarray(texture[:, 3 * step : 3 * step + 128])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            if audio:
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 800), "f4"), "fltp", "mono")
                samples.sample_rate = 8000
                container.mux(audio.encode(samples))
        container.mux(stream.encode())
    return str(path)


def in_sequence(path):
    """By PyAV alone."""
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            if frame.format.name == "gray12le":
                rows = np.frombuffer(frame.planes[0], "<u2").reshape(frame.height, -1)
                yield rows[:, : frame.width, None].copy()
            else:
                yield frame.to_ndarray(format="rgb24")


def frames_of(path, numbers):
    stamps = packets.index_of(str(path)).frames["stamp"]
    return list(clips.part_of_clip(str(path), lambda: stamps[numbers].tolist()))


def assert_each_frame_is_right(*paths):
    expected = [list(in_sequence(path)) for path in paths]
    for number in np.random.default_rng(0).permutation(len(expected[0])):
        for path, frames in zip(paths, expected, strict=True):
            assert np.array_equal(frames_of(path, [number]), [frames[number]]), (path, number)


@pytest.fixture(scope="module", params=CODECS)
def clip(request, tmp_path_factory):
    return write_moving(tmp_path_factory.mktemp("clip") / request.param, *CODECS[request.param])


def test_each_frame_equals_a_sequential_decode(clip):
    assert_each_frame_is_right(clip)


def test_any_choice_of_frames(clip):
    expected = np.stack(list(in_sequence(clip)))

    @given(st.lists(st.integers(0, COUNT - 1), min_size=1, max_size=12), st.booleans())
    def check(numbers, is_sorted):
        numbers = sorted(numbers) if is_sorted else numbers
        assert np.array_equal(frames_of(clip, numbers), expected[numbers])

    check()


def test_files_share_decoders_only_if_they_may(tmp_path):
    def h264(name, options=(), **arguments):
        return write_moving(
            tmp_path / name, "libx264", "yuv420p", {"g": "6", **dict(options)}, **arguments
        )

    plain, coarse = h264("plain.mp4"), h264("coarse.mp4", {"crf": "40"}, seed=1)
    (tmp_path / "list").write_text("file plain.mp4\nfile coarse.mp4\n")
    joined = str(tmp_path / "joined.mp4")
    with av.open(str(tmp_path / "list"), format="concat") as parts, av.open(joined, "w") as whole:
        stream = whole.add_stream_from_template(parts.streams.video[0])
        for packet in parts.demux(video=0):
            if packet.size:
                packet.stream = stream
                whole.mux(packet)
    assert_each_frame_is_right(joined)
    others = [h264("sound.mp4", seed=2, sound=True), h264("hd.mp4", colorspace=1, color_range=2)]
    assert_each_frame_is_right(plain, coarse, *others)


@pytest.fixture
def counts(monkeypatch):
    """How many packets are read, and how often a container is opened."""
    counts = {"read": 0, "opened": 0}

    def counting(name, function):
        def counted(*arguments):
            counts[name] += 1
            return function(*arguments)

        return counted

    for owner, name in [(packets.PacketIndex, "read"), (decoders, "opened")]:
        monkeypatch.setattr(owner, name, counting(name, getattr(owner, name)))
    return counts


def table_of(root, path=None):
    return dl.DLataset.from_path(root, shuffle=False, seed=0, lazy=True).to_table(path)


def test_indexing_decodes_nothing_and_a_window_each_packet_once(tmp_path, counts):
    root = write_lerobot(tmp_path / "data", "v3.0", [20] * 6, "libsvtav1")
    episodes = dl.DLataset.from_path(root, shuffle=False, seed=0, lazy=True)
    counts["read"] = 0
    table = episodes.to_table()
    assert counts["read"] == 0
    assert frame_numbers(table[24:32]["observation"]["images"]["top"]) == list(range(24, 32))
    assert counts["read"] == 8

    opened, files = counts["opened"], psutil.Process().num_fds()
    for row in range(120):
        table[row * 37 % 120]
    assert (counts["opened"], psutil.Process().num_fds()) == (opened, files)


def test_a_map_fetches_as_the_table_does_and_resumes(tmp_path):
    table = table_of(write_lerobot(tmp_path / "data", "v3.0", [9, 7, 8]))
    frames = dl.DLataset.from_tables(table, seed=3, window={"observation": [-2, 0]})
    batches = frames.frame_map(T.decode_images).batch(5)
    first, second = batches.iterator(), batches.iterator()
    for batch, stored in zip(itertools.islice(first, 4), frames.batch(5).iterator(), strict=False):
        strings = stored["observation"]["images"]["top"]
        assert frame_numbers(strings[:, 1]) == batch["index"].tolist()
        assert np.array_equal(batch["observation"]["images"]["top"][:, 0], decoded(strings[:, 0]))
    second.load_state_dict(first.state_dict())
    assert np.array_equal(*(next(one)["observation"]["images"]["top"] for one in (first, second)))


def cut(file):
    write_numbered(file, range(10, 20), movflags="faststart")
    file.write_bytes(file.read_bytes()[:-150])


CHANGES = {
    "missing": os.remove,
    "cut": cut,
    "without its index": lambda file: file.write_bytes(file.read_bytes()[:900]),
    "shorter": lambda file: write_numbered(file, range(4)),
    "of another size": lambda file: write_clip(file, np.zeros((10, 32, 48, 3), np.uint8)),
}


@pytest.fixture
def dataset(tmp_path):
    root = write_lerobot(tmp_path / "data", "v2.1", [10, 10, 10])
    return root, root / "films/0" / CAMERA / "1.mp4"


@pytest.mark.parametrize("change", CHANGES)
def test_a_bad_video_is_named_when_it_is_indexed(dataset, change):
    root, file = dataset
    CHANGES[change](file)
    with pytest.raises(Exception, match=r"top/1\.mp4"):
        table_of(root)


@pytest.mark.parametrize("change", [*CHANGES, "others of the same length"])
def test_a_video_that_changes_under_a_table_is_named_with_the_frame(dataset, change):
    root, file = dataset
    table = table_of(root)
    table[19]
    CHANGES.get(change, lambda file: write_numbered(file, range(50, 60)))(file)
    with pytest.raises(ValueError, match=r"Episode 1 .* Frame 9: .*top/1\.mp4"):
        table[19]
    assert frame_numbers(table[[5, 25]]["observation"]["images"]["top"]) == [5, 25]


def test_a_copy_of_a_video_serves_as_well(dataset):
    root, file = dataset
    table = table_of(root)
    os.replace(shutil.copy(file, root / "copy"), file)
    assert frame_numbers(table[10:20]["observation"]["images"]["top"]) == list(range(10, 20))


def test_a_longer_video_is_pointed_out(dataset):
    root, file = dataset
    write_numbered(file, range(30))
    with pytest.warns(UserWarning, match=r"1\.mp4 has 30 frames for 10 rows"):
        table_of(root)


def test_the_stored_index_is_used_and_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("dlimp._base.storage._TICK_SECONDS", -1)
    path = write_moving(tmp_path / "a.mp4", *CODECS["h264.mp4"])
    expected = frames_of(path, [17])
    (stored,) = tmp_path.glob("dlimp/packets/*")
    whole = stored.read_bytes()
    for contents in (whole, whole[:300], whole[:700] + b"\xff" * 9 + whole[709:], b""):
        stored.write_bytes(contents)
        packets._index_at.cache_clear()
        with monkeypatch.context() as patch:
            if contents is whole:
                patch.delattr(packets, "_scan")
            assert np.array_equal(frames_of(path, [17]), expected)


@pytest.mark.parametrize(("interval", "count"), [(2, 0), (250, 1)])
def test_distant_keyframes_give_one_warning(tmp_path, interval, count):
    options = {"x264-params": f"keyint={interval}:scenecut=0"}
    path = write_moving(tmp_path / "a.mp4", "libx264", "yuv420p", options)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        frames_of(path, list(range(COUNT)))
        assert not shown
        frames_of(path, [39, 30, 20])
    assert len(shown) == count
    assert all(" ms to decode, 20 times" in str(w.message) for w in shown)
    assert all("resize=" in str(w.message) for w in shown)


@pytest.mark.exhaustive_but("97-lerobot_v3_droid")
@pytest.mark.parametrize("name", ["lerobot_v2", "lerobot_v21", "lerobot_v3", "lerobot_v3_droid"])
@pytest.mark.parametrize("most", [97, 1])
def test_every_frame_of_the_real_videos(real_data, name, most):
    """Each run of up to `most` frames starts from a keyframe of its own."""
    paths = sorted((real_data / "raw" / name).rglob("*.mp4"))
    assert paths
    for path in paths:
        with contextlib.closing(in_sequence(path)) as expected:
            count = len(packets.index_of(str(path)).frames)
            for start in range(0, count, most):
                numbers = list(range(start, min(count, start + most)))
                assert all(np.array_equal(f, next(expected)) for f in frames_of(path, numbers))
            assert next(expected, None) is None
