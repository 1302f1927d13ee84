"""What `dlimp preview` puts in a page and in a video."""

import base64
import io
import json
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from factories import encode, flip_byte, gap, record_starts, stored_ids, write_records
from PIL import Image
from recordings import TASKS, frame_numbers, write_lerobot

import dlimp._tools
from dlimp._cli import main


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.data = [], None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.data is None and self.tags and self.tags[-1][1].get("id") == "data":
            self.data = json.loads(text)


@pytest.fixture
def preview(tmp_path):
    def run(dataset, *flags):
        path = tmp_path / "pages/preview.html"
        assert main(["preview", str(dataset), "-o", str(path), *map(str, flags)]) == 0
        return Page(path)

    return run


def pictures(episode, name):
    (frames,) = [camera["frames"] for camera in episode["cameras"] if camera["name"] == name]
    return [f and np.asarray(Image.open(io.BytesIO(base64.b64decode(f)))) for f in frames]


def curve(episode, key):
    (values,) = [each["values"] for each in episode["curves"] if each["key"] == key]
    return np.frombuffer(base64.b64decode(values), "<f8").reshape(-1, episode["length"]).T


def greys(levels):
    return [encode(np.full((32, 48, 3), level, np.uint8)) for level in levels]


def test_the_chosen_rlds_episodes_are_shown(builder, preview):
    episodes = preview(builder.data_dir, "--start", 4, "--episodes", 5).data["episodes"]
    assert [episode["number"] for episode in episodes] == [4, 5, 6, 7, 8]
    assert [curve(episode, "action")[0, 0] for episode in episodes] == stored_ids(builder)[4:9]
    names = {camera["name"] for camera in episodes[0]["cameras"]}
    assert names == {"observation/image", "observation/range", "observation/depth"}


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        ("--episodes 2", [0, 1]),
        ("--episodes 2-2", [2]),
        ("--episodes 9,3-4", [3, 4, 9]),
        ("--episodes marks.txt", [7]),
        ("--episodes marks.txt --split val", [1]),
        ("--episodes 1,2 --split train[5:9]", [1, 2]),
    ],
)
def test_a_number_is_a_count_and_a_list_chooses(builder, preview, tmp_path, flags, numbers):
    marks = tmp_path / "marks.txt"
    marks.write_text("train:7  # lift the cup\nval:1\n")
    data = preview(builder.data_dir, *flags.replace(marks.name, str(marks)).split()).data
    assert [episode["number"] for episode in data["episodes"]] == numbers
    for episode in data["episodes"]:
        split, number = data["list"]["rows"][episode["number"]]["entry"].split(":")
        assert curve(episode, "action")[0, 0] == stored_ids(builder, split)[int(number)]


def test_every_episode_is_listed_and_a_damaged_one_with_its_fault(tmp_path, preview, capsys):
    records = [
        {"x": np.zeros(n + 2), "task/goal": greys([9] * (n + 2)), "lang": f"go {n % 2}"}
        for n in range(4)
    ]
    path = write_records(tmp_path / "0.tfrecord", records)
    flip_byte(path, record_starts(path)[2] + 40)
    listed = preview(path, "--episodes", 1).data["list"]
    assert listed["texts"] == ["go 0", "go 1"]
    facts = [(row.get("length"), row["texts"]) for row in listed["rows"]]
    assert facts == [(2, [0]), (3, [1]), (None, []), (5, [1])]
    assert "checksum" in listed["rows"][2]["fault"]
    assert "1 episode cannot be read" in capsys.readouterr().err


def test_a_camera_of_junk_is_a_fault_and_a_missing_one_is_none(tmp_path, preview):
    records = [{"x": np.zeros(2), "wrist": frames} for frames in ([b"junk"] * 2, "", greys([1, 2]))]
    episodes = preview(write_records(tmp_path / "0.tfrecord", records)).data["episodes"]
    assert [each["fault"] for each in episodes] == ["no image of 'wrist' decodes.", None, None]


def test_damaged_video_is_a_fault_of_its_episode_alone(tmp_path, preview, capsys):
    av = pytest.importorskip("av")
    root = write_lerobot(tmp_path / "in", "v2.1", [3, 4, 5])
    lost, garbled, _ = sorted(root.glob("films/*/*/*.mp4"))
    lost.unlink()
    with av.open(str(garbled)) as container:
        start = next(container.demux()).pos
    flip_byte(garbled, start)

    data = preview(root).data
    assert lost.name in data["list"]["rows"][0]["fault"]
    faults = {episode["number"]: bool(episode["fault"]) for episode in data["episodes"]}
    assert faults == {1: True, 2: False}
    assert main(["preview", str(root), "-o", str(tmp_path / "out.mp4")]) == 0
    said = capsys.readouterr()
    assert said.out.count("Wrote episodes 1-2 of 3") == said.err.count("Episode 0 ") == 2


def test_instructions_are_known_by_whole_words(tmp_path, preview):
    instructions = ["lang", "natural_language_instruction", "obs/taskName", "subtask2", "text"]
    others = ["context", "flange_frame", "task_id", "texture"]
    record = {"x": np.zeros(2)} | {key: key for key in instructions + others}
    data = preview(write_records(tmp_path / "0.tfrecord", [record])).data
    assert list(dict(data["episodes"][0]["instructions"])) == data["list"]["texts"] == instructions
    assert list(dict(data["episodes"][0]["notes"])) == others


def test_video_is_shown_at_the_kept_steps(tmp_path, preview):
    data = preview(write_lerobot(tmp_path / "in", "v3.0", [3, 60]), "--max-frames", 40).data
    episode = data["episodes"][1]
    frames = map(base64.b64decode, episode["cameras"][0]["frames"])
    assert frame_numbers(list(frames)) == [3 + step for step in episode["pictureSteps"]]
    assert sorted(data["list"]["texts"]) == TASKS


def test_real_names_and_rate(real_data, preview):
    root = real_data / "raw/lerobot_v2"
    info = json.loads((root / "meta/info.json").read_text())
    lines = (root / "meta/episodes.jsonl").read_text().splitlines()
    data = preview(root, "--episodes", 1, "--max-frames", 1).data
    labels = {each["key"]: each["labels"] for each in data["episodes"][0]["curves"]}
    assert labels["observation/state"] == info["features"]["observation.state"]["names"]
    assert data["fps"] == info["fps"] == 20
    lengths = [row["length"] for row in data["list"]["rows"]]
    assert lengths == [json.loads(line)["length"] for line in lines]


def test_real_pictures_and_instructions(real_data, preview):
    path = real_data / "rlds/bridge_dataset"
    (shown,) = preview(path, "--episodes", 1).data["episodes"]
    stored = next(dlimp.DLataset.from_rlds(path, shuffle=False).iterator())
    expected = [np.asarray(Image.open(io.BytesIO(s))) for s in stored["observation"]["image_1"]]
    assert np.abs(np.int32(pictures(shown, "observation/image_1")) - expected).mean() < 6
    text = stored["language_instruction"][0].decode()
    assert shown["instructions"] == [["language_instruction", [[0, text]]]]


def test_a_long_episode_keeps_fewer_pictures_but_every_action(tmp_path, preview):
    actions = np.random.default_rng(0).normal(size=(201, 2))
    actions[7, 1] = np.nan
    record = {"image": greys(range(201)), "actions": actions, "lang": ["go"] * 90 + ["stop"] * 111}
    path = write_records(tmp_path / "0.tfrecord", [record])
    data = preview(path, "--max-frames", 5, "--size", 24).data
    (episode,) = data["episodes"]
    assert episode["pictureSteps"] == [0, 50, 100, 150, 200]
    expected = [np.full((16, 24, 3), step) for step in episode["pictureSteps"]]
    assert gap(pictures(episode, "image"), expected) <= 1
    assert episode["instructions"] == [["lang", [[0, "go"], [90, "stop"]]]]
    np.testing.assert_array_equal(curve(episode, "actions"), actions)
    counts, edges = np.histogram(np.delete(actions[:, 1], 7), 24)
    histogram = data["histograms"][1]
    assert (histogram["counts"], histogram["high"]) == (counts.tolist(), edges[-1])


def test_depth_raw_pixels_and_missing_images(tmp_path, preview, capsys):
    depth = np.repeat(np.uint16([0, 300, 900]), 16)[None].repeat(16, 0)
    record = {
        "depth": [encode(depth)] * 3,
        "float_depth": np.stack([np.where(depth, depth / 1000, np.nan)] * 3),
        "channels_first": np.broadcast_to(np.float32([1, 0.5, 0])[:, None, None], (3, 3, 16, 16)),
        "wrist": [*greys([9]), b"", b"\x89PNG junk"],
    }
    (episode,) = preview(write_records(tmp_path / "0.tfrecord", [record])).data["episodes"]
    for key in "depth", "float_depth":
        nothing, near, far = pictures(episode, key)[0][8, 8::16].sum(-1)
        assert nothing < 15 and near > far + 200
    assert gap(pictures(episode, "channels_first")[0][8, 8], [255, 128, 0]) <= 2
    assert pictures(episode, "wrist")[1:] == [None, None]
    assert "images of 'wrist' that do not decode" in capsys.readouterr().err


def test_text_stays_text_and_nothing_is_fetched(tmp_path, preview):
    text = '</script><!-- <b>$data</b> & "größe"'
    path = write_records(tmp_path / "<b>/0.tfrecord", [{"lang": text, "<b>": np.zeros(2)}])
    page = preview(path)
    assert page.data["episodes"][0]["instructions"] == [["lang", [[0, text]]]]
    assert "b" not in dict(page.tags)
    links = [value for _, given in page.tags for k, value in given.items() if k in ("src", "href")]
    assert links == ["data:,"]


def test_an_mp4_has_every_step_and_a_place_for_each_camera(tmp_path):
    av = pytest.importorskip("av")
    records = [
        {"a": greys([40, 80]), "b": "", "lang": "one"},
        {"a": greys([120, 160, 200]), "b": greys([240, 200, 160]), "lang": "two"},
    ]
    path, video = write_records(tmp_path / "0.tfrecord", records), tmp_path / "out.mp4"
    assert main(["preview", str(path), "-o", str(video), "--size", "201", "--fps", "5"]) == 0
    with av.open(str(video)) as container:
        assert container.streams.video[0].average_rate == 5
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert gap(frames[:, 120, 100, 1], [40, 80, 120, 160, 200]) <= 4
    assert gap(frames[2:, 120, 300, 1], [240, 200, 160]) <= 4


def test_a_failed_mp4_leaves_the_earlier_file(tmp_path, capsys, monkeypatch):
    pytest.importorskip("av")
    path, video = write_records(tmp_path / "0.tfrecord", [{"x": [1, 2]}]), tmp_path / "out.mp4"
    video.write_text("earlier")
    assert main(["preview", str(path), "-o", str(video)]) == 1
    assert "no images" in capsys.readouterr().err

    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "dlimp._tools.movie")
    monkeypatch.delattr(dlimp._tools, "movie")
    assert main(["preview", str(path), "-o", str(video)]) == 1
    assert "dlimp[video]" in capsys.readouterr().err
    assert video.read_text() == "earlier" and set(tmp_path.iterdir()) == {path, video}
