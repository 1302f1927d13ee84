"""The flags of `dlimp convert` that merge, choose, rename, label and turn."""

import io
import json
import re
import shutil

import h5py
import numpy as np
import pytest
import simplejpeg
from factories import encode
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from recordings import (
    CAMERA,
    TASKS,
    Bag,
    convert,
    converted,
    decoded,
    frame_numbers,
    numbered_frame,
    psnr,
    read_back,
    write,
    write_bridge_trajectory,
    write_clip,
    write_lerobot,
)

import dlimp as dl
from dlimp._base import episode_lists
from dlimp._base.corrections import Turn
from dlimp._cli import main
from dlimp._formats import numpy as numpy_source
from dlimp._media import images

TOP = "observation/images/top"
RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (2, 16, 24, 3), np.uint8)
# Pillow's rotations are anticlockwise.
PILLOW = {
    90: Image.Transpose.ROTATE_270,
    180: Image.Transpose.ROTATE_180,
    270: Image.Transpose.ROTATE_90,
    "vertical": Image.Transpose.FLIP_TOP_BOTTOM,
    "horizontal": Image.Transpose.FLIP_LEFT_RIGHT,
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def days(tmp_path):
    return [record(tmp_path / "day1", range(3)), record(tmp_path / "day2", range(10, 14))]


def record(folder, numbers, **others):
    folder.mkdir(exist_ok=True)
    for place, n in enumerate(numbers):
        np.savez(folder / f"{place}.npz", id=np.full(2, n), action=np.float32([n, n]), **others)
    return folder


def merge(sources, output, *flags):
    return main(["convert", "auto", *map(str, [*sources, output, "--workers", 0, *flags])])


def first_of(key, output, split="train"):
    values = [episode[key][0] for episode in read_back(output, split)]
    return [value.decode() if isinstance(value, bytes) else value for value in values]


def turned(frames, *ways):
    pictures = [Image.fromarray(frame) for frame in frames]
    for way in ways:
        pictures = [picture.transpose(PILLOW[way]) for picture in pictures]
    return np.stack(pictures)


def test_inputs_are_merged_in_order(days, out):
    assert merge(days[::-1], out) == 0
    assert first_of("id", out) == [10, 11, 12, 13, 0, 1, 2]
    assert first_of("traj_metadata/converted_from", out)[3:5] == ["day2/3.npz", "day1/0.npz"]


@pytest.mark.parametrize("output_format", ["tfrecord", "rlds"])
def test_formats_are_merged(tmp_path, out, capsys, output_format):
    lerobot = write_lerobot(tmp_path / "lerobot", "v3.0", [2, 3])
    frames = np.stack([numbered_frame(n, 32, 32) for n in (7, 8)])
    folder = record(tmp_path / "npz", [0], cam=frames, language_instruction="wave")
    write_clip(tmp_path / "clips/a.mp4", [numbered_frame(9)] * 2)
    write(tmp_path / "clips/captions.csv", "file,caption\na,pour")
    sources = [tmp_path / "clips", lerobot, folder]
    flags = ["--format", output_format, "--on-error", "skip"]
    flags += [f"--drop={glob}" for glob in ("action*", "*index", "timestamp", "id")]

    assert merge(sources, out, *flags) == 1
    message = capsys.readouterr().err
    assert f"{sources[0]} and {lerobot} differ. Only clips has ['observation/image']" in message
    flags += ["--rename", f"{TOP}=cam", "--rename", "observation/image=cam"]
    assert merge(sources, out, *flags) == 1
    assert "[32, 32, 3] in npz. Pass --resize 'cam=64x64'" in capsys.readouterr().err
    assert merge(sources, out, *flags, "--resize", "cam=64x64") == 0
    assert "npz gives no rate" in capsys.readouterr().err

    episodes = read_back(out)
    assert [frame_numbers(e["cam"]) for e in episodes] == [[9, 9], [0, 1], [2, 3, 4], [7, 8]]
    assert first_of("language_instruction", out) == ["pour", TASKS[0], TASKS[0], "wave"]
    assert episodes[2]["language_instruction"][1].decode() == TASKS[1]
    origins = ["clips/a.mp4", "lerobot episode 0", "lerobot episode 1", "npz/0.npz"]
    assert first_of("traj_metadata/converted_from", out) == origins
    # Now a caption for the whole clip follows a text for each step.
    assert merge(sources[::-1], "reversed", *flags, "--resize", 16) == 0
    assert read_back(tmp_path / "reversed")[-1]["language_instruction"].tolist() == [b"pour"] * 2


def test_splits_are_merged_by_name(days, tmp_path, out):
    rlds = tmp_path / "rlds"
    assert convert("numpy", days[1], rlds, "--format", "rlds", "--train-proportion", 0.5) == 0
    train, val = first_of("id", rlds), first_of("id", rlds, "val")
    assert merge([rlds, days[0]], out, "--format", "rlds", "--exclude", "val:0,train:2") == 0
    assert first_of("id", out) == [*train, 1, 2]
    assert first_of("id", out, "val") == val[1:]


def test_rates_and_dimensions_must_agree(tmp_path, out, capsys):
    sources = [write_lerobot(tmp_path / name, "v2.1", [2], codec=None) for name in "ab"]

    def declare(source, fps, names):
        info = json.loads((source / "meta/info.json").read_text())
        info["features"]["action"]["names"] = names
        write(source / "meta/info.json", info | {"fps": fps})

    declare(sources[0], 10, ["x", "y"])
    declare(sources[1], 30, ["y", "x"])
    assert merge(sources, out) == 1
    assert f"{sources[0]} has 10 and {sources[1]} has 30" in capsys.readouterr().err
    assert merge(sources, out, "--fps", 20) == 1
    assert f"but ['y', 'x'] in {sources[1]}" in capsys.readouterr().err
    declare(sources[1], 30, ["x", "y"])
    assert merge(sources, out, "--fps", 20, "--rename", "action=command") == 0
    about = json.loads((out / "train/dlimp-manifest.json").read_text())
    assert '"fps": 20' in json.dumps(about) and '{"command": ["x", "y"]}' in json.dumps(about)


def test_no_episode_comes_twice(days, tmp_path, out, capsys):
    (tmp_path / "latest").symlink_to("day1")
    for other, message in [("day1/", "the same"), ("latest", "the same"), ("day1/1.npz", "both")]:
        assert merge(["day1", "day2", other], out) == 1
        assert message in capsys.readouterr().err
    assert merge(days, days[1], "--overwrite") == 1
    assert "is or holds the input" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--episodes", "5,1-3", "--exclude", "2"], [1, 10, 12]),
        (["--exclude", "day2=list.txt", "--exclude", "0"], [1, 2, 10, 13]),
        (["--episodes", "./day2/=3"], [0, 1, 2, 13]),
        (["--exclude", "empty.txt"], [0, 1, 2, 10, 11, 12, 13]),
    ],
)
def test_choosing(days, tmp_path, out, capsys, flags, expected):
    write(tmp_path / "list.txt", "\ufeff# suspects\r\ntrain:1  # a jump\r\n\r\n2\r\n")
    write(tmp_path / "empty.txt", "# none\n")
    assert merge(days, out, *flags) == 0
    assert first_of("id", out) == expected
    assert ("day1 is 0-2, day2 is 3-6" in capsys.readouterr().err) == ("--exclude" in flags[2:])


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 9)), min_size=1), st.data())
def test_lists_of_ranges(ranges, data):
    forms = st.sampled_from(["{}-{}", "{} - {}", "val:{}-{}", "{}\N{EN DASH}{}", '"{}.0-{}"'])
    separator = data.draw(st.sampled_from([",", ", ", ";", " "]))
    text = separator.join(data.draw(forms).format(a, a + n) for a, n in ranges)
    expected = sorted({k for a, n in ranges for k in range(a, a + n + 1)})
    assert episode_lists.read(text, {"val": 60}, "--exclude").numbers == {"val": expected}


@pytest.mark.parametrize(
    "contents, message",
    [
        ("1\n2", "line 1: '1' must name one of the splits"),
        ("val:1\nval:3", "line 2: 'val:3' is not among the episodes of val, which are 0-2"),
        ("val:2-1", "runs backwards"),
        ("frozen val:1", "'frozen' is no episode"),
        ("val:0-999999999999999999", "not among"),
        *((text, "one episode or two") for text in ("train:1,002", '"1,200"', "1\xa0200")),
    ],
)
def test_a_bad_list_names_its_line(tmp_path, contents, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        episode_lists.read(str(write(tmp_path / "x", contents)), {"train": 9, "val": 3}, "--x")


def test_numbers_are_those_of_verify(tmp_path, out, capsys):
    source = write_lerobot(tmp_path / "in", "v2.1", [2, 2, 2, 2])
    (source / "rows/0/01.parquet").unlink()
    write(source / f"films/1/{CAMERA}/3.mp4", "broken")
    assert main(["verify", str(source)]) == 1
    assert re.findall(r"train episode (\d)", capsys.readouterr().out) == ["1", "3"]
    assert convert("lerobot", source, out, "--skip-missing", "--exclude", "0") == 1
    assert "dlimp: Episode 3 (" in capsys.readouterr().err
    for flags in (["--skip-missing", "--exclude", "3"], ["--exclude", "1,3"]):
        assert convert("lerobot", source, out, "--overwrite", *flags) == 0
        assert first_of("episode_index", out) == [0, 2]


def test_records_keep_their_numbers_after_a_lost_shard(days, tmp_path, out):
    assert merge(days, "rlds", "--format", "rlds", "--shard-size", 2) == 0
    for number in (0, 3):
        next(tmp_path.glob(f"rlds/**/*-0000{number}-of-*")).unlink()
    assert convert("rlds", "rlds", out, "--skip-missing", "--exclude", "3,6") == 0
    assert first_of("id", out) == [2, 11, 12]


def test_renaming(tmp_path, out):
    arrays = {"obs/rgb": PIXELS, "obs/a": [1, 2], "obs/b": [3, 4], "task": "wave", "ok": True}
    source = record(tmp_path / "in", [5], **arrays, seed=[7, 7])
    names = ["obs=observation", "obs/rgb=image", "id=action", "action=id", "ok=success"]
    names += ["task=language_instruction", "seed=traj_metadata/seed"]
    flags = [*(f"--rename={pair}" for pair in names), "--resize", "obs/rgb=8", "--flip", "vertical"]
    (episode,) = converted("numpy", source, out, *flags)
    assert decoded(episode.pop("image")).shape == (2, 8, 8, 3)
    assert (episode["id"].dtype, episode["action"].dtype) == (np.float32, np.int64)
    assert {key: value.tolist() for key, value in episode.items()} == {
        "observation/a": [1, 2],
        "observation/b": [3, 4],
        "id": [5, 5],
        "action": [5, 5],
        "language_instruction": [b"wave"] * 2,
        "traj_metadata/success": [True] * 2,
        "traj_metadata/seed": [7, 7],
        "traj_metadata/converted_from": [b"0.npz"] * 2,
    }


def test_instructions(days, tmp_path, out, capsys):
    table = 'My labels\n\nTask;Episode\n"öffne; dann zu";1,0\nstack;5-6\n;\n'
    flags = ["--instruction", write(tmp_path / "labels.csv", table)]
    assert merge(days, out, *flags, "--instruction", "day2=pour", "--instruction", "wait.") == 0
    expected = ["wait.", "öffne; dann zu", "wait.", "pour", "pour", "stack", "stack"]
    assert first_of("language_instruction", out) == expected

    flags = ["--instruction", write(tmp_path / "fix.csv", "episode,instruction\n3,tip\n")]
    assert convert("auto", out, "again", *flags, "--format", "rlds", "--exclude", 0) == 0
    expected[3] = "tip"
    assert first_of("language_instruction", tmp_path / "again") == expected[1:]
    assert convert("auto", days[1], out, *flags, "--overwrite") == 0
    assert first_of("language_instruction", out) == ["", "", "", "tip"]
    assert "gets an empty one" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, message",
    [
        *(
            (["--instruction", path], "looks like the path of a table")
            for path in ("label.csv", "my labels.cvs", "tables/labels", "labels", "~/no such")
        ),
        (["--instruction", "dya2=pour"], "'dya2' is none of the inputs"),
        (["--instruction", "labels.csv"], "line 3 gives '1' a second instruction"),
        (["--instruction", " "], "is empty"),
        (["--instruction", "a", "--instruction", "b"], "two texts"),
        (["--exclude", "suspects.txt"], "neither a file nor numbers"),
        (["--exclude", "day1=3"], "which are 0-2"),
        (["--exclude", "0-6"], "No episode is left"),
        (["--rename", "act=x"], "--rename 'act' matches no key"),
        (["--rename", "id=action"], "collides"),
        (["--rename", "id=a", "--rename", "id=b"], "both 'a' and 'b'"),
        (["--rotate", "cam=90"], "--rotate 'cam' matches no key"),
        (["--flip", "vertical"], "--flip '*' matches no frames"),
        (["--require-camera", "action"], "matches no camera"),
    ],
)
def test_a_mistake_is_named(days, tmp_path, out, capsys, flags, message):
    write(tmp_path / "labels.csv", "episode,instruction\n0-2,a\n1,b\n")
    assert merge(days, out, *flags) == 1
    assert message in capsys.readouterr().err
    assert not list(out.rglob("*.tfrecord"))


@given(st.sampled_from([0, 90, 180, 270]), st.booleans(), st.booleans())
def test_turns_agree_with_pillow(degrees, vertical, horizontal):
    ways = filter(None, [degrees, "vertical" * vertical, "horizontal" * horizontal])
    turn = Turn(degrees, vertical, horizontal)
    np.testing.assert_array_equal(turn(PIXELS, (1, 2)), turned(PIXELS, *ways))
    assert turn.is_upending == (degrees % 180 == 0 and turn(np.array([[0], [1]]))[0, 0] == 1)


@pytest.mark.exhaustive_but("numpy", "rlds")
@pytest.mark.parametrize("source_format", ["numpy", "tfrecord", "rlds"])
def test_every_kind_of_frame_is_turned(tmp_path, out, source_format):
    depth = RANDOM.integers(0, 60_000, (2, 16, 24), np.uint16)
    arrays = {"rgb": PIXELS, "grey_cam": PIXELS[..., :1], "depth": depth}
    arrays |= {"depth_m": np.float32(depth / 7), "mask": depth > 30_000, "goal_image": PIXELS[:1]}
    arrays |= {"wrist": np.float32(PIXELS).transpose(0, 3, 1, 2) / 7}
    kept = {"camera_pose": np.float32(depth[:, :4, :4]), "points": np.float32(PIXELS[:, 0])}
    intrinsics = np.float32(depth[:, :3, :3])
    source = record(tmp_path / "in", [0], **arrays, **kept, depth_intrinsics=intrinsics)
    flags = ["--image-format", "png"]
    if source_format != "numpy":
        assert convert("numpy", source, "records", "--format", source_format, *flags) == 0
        source, flags = "records", []
    (episode,) = converted("auto", source, out, "--rotate", 90, "--flip", "*=vertical", *flags)

    def check(found, frames):
        np.testing.assert_array_equal(found, turned(frames, 90, "vertical"), strict=True)

    check(decoded(episode["rgb"]), PIXELS)
    check(decoded(episode["traj_metadata/goal_image"][:1]), PIXELS[:1])
    check(decoded(episode["grey_cam"]), PIXELS[..., 0])
    check(decoded(episode["depth"]), depth)
    check(decoded(episode["depth_m"]).view("<f4")[..., 0], arrays["depth_m"])
    check(episode["mask"], arrays["mask"])
    check(episode["wrist"][:, 1], arrays["wrist"][:, 1])
    assert decoded(episode["depth_intrinsics"]).tobytes() == intrinsics.tobytes()
    for key, value in kept.items():
        np.testing.assert_array_equal(episode[key], value)


def test_video_is_turned(tmp_path, out):
    source = write_lerobot(tmp_path / "in", "v3.0", [3])
    (episode,) = converted("lerobot", source, out, "--rotate", "*top=270")
    assert psnr(decoded(episode[TOP]), turned(map(numbered_frame, range(3)), 270)) > 35


def test_bags_are_turned(tmp_path, out):
    bag, depth = Bag("mcap"), RANDOM.integers(0, 60_000, (2, 16, 24), np.uint16)
    for step in range(2):
        bag.image(step / 10, PIXELS[step])
        bag.image(step / 10, depth[step], "16UC1", "/depth")
    flags = ["--topic", "rgb=/camera", "--topic", "depth=/depth", "--reference", "/camera"]
    flags += ["--rotate", 270, "--image-format", "png"]
    (episode,) = converted("rosbag", bag.write(tmp_path / "bag"), out, *flags)
    np.testing.assert_array_equal(decoded(episode["rgb"]), turned(PIXELS, 270))
    np.testing.assert_array_equal(decoded(episode["depth"]), turned(depth, 270))


def test_a_jpeg_is_encoded_once(tmp_path, out):
    folder = write_bridge_trajectory(tmp_path / "in", cameras=(0, 1))
    jpeg = write(folder / "images0/im_0.jpg", encode(PIXELS[0], "JPEG")).read_bytes()
    flags = ["--rotate", "90", "--rotate", "obs/images1=0", "--resize", 64, "--bgr", "*0"]
    (episode,) = converted("bridgedata", folder, out, *flags)
    pixels = turned([np.asarray(Image.open(io.BytesIO(jpeg)))], 90)[0, ..., ::-1]
    resized = images.resizing.for_storage(pixels, "image", (64, 64), "stretch")
    once = simplejpeg.encode_jpeg(resized, 95, "RGB", "420")
    assert episode["obs/images0"][0] == once
    assert episode["obs/images1"][0] == (folder / "images1/im_0.jpg").read_bytes()


def test_float_depth_keeps_depth_in_its_name(tmp_path, out, capsys):
    source = record(tmp_path / "in", [0], depth=np.ones((2, 8, 8), np.float32))
    assert convert("numpy", source, "records") == 0
    for one in (source, "records"):
        assert convert("auto", one, out, "--rename", "depth=range") == 1
        assert "'depth' in its name" in capsys.readouterr().err


@pytest.mark.parametrize(
    "convention, flags, warns, stored",
    [
        ("opengl", [], True, "opengl"),
        ("opengl", ["--flip", "*agentview*=vertical"], True, "opengl"),
        ("opengl", ["--flip", "vertical"], False, "opencv"),
        ("opengl", ["--rotate", "*_rgb=180"], False, "opencv"),
        ("opengl", ["--drop", "obs"], False, "opengl"),
        ("opencv", [], False, "opencv"),
    ],
)
def test_libero_is_said_to_be_upside_down(out, capsys, convention, flags, warns, stored):
    with h5py.File("libero.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.zeros((2, 7))
        for camera in ("agentview_rgb", "eye_in_hand_rgb"):
            file[f"data/demo_0/obs/{camera}"] = PIXELS
        file["data"].attrs["macros_image_convention"] = convention
    assert convert("hdf5", "libero.hdf5", out, *flags) == 0
    assert ("--flip vertical" in capsys.readouterr().err) == warns
    assert first_of("traj_metadata/macros_image_convention", out) == [stored]
    if warns:
        with pytest.warns(UserWarning, match="upside down"):
            dl.DLataset.from_path("libero.hdf5")


def test_episodes_without_a_camera_are_left_out(tmp_path, out, capsys):
    source = write_lerobot(tmp_path / "in", "v2.1", [2, 2, 2])
    (source / f"films/0/{CAMERA}/1.mp4").unlink()
    assert convert("lerobot", source, "blank", "--skip-missing") == 0
    for one, flags in [(source, []), (source, ["--skip-missing"]), ("blank", [])]:
        assert convert("auto", one, out, "--require-camera", "*", "--overwrite", *flags) == 0
        assert f"Left out 1 episode(s) that lack '{TOP}': train:1." in capsys.readouterr().err
        assert [frame_numbers(episode[TOP]) for episode in read_back(out)] == [[0, 1], [4, 5]]


def test_a_camera_that_is_padded_with_black_is_lacking(tmp_path, out):
    source = record(tmp_path / "in", range(3), wrist=PIXELS, spare=0 * PIXELS)
    record(source, [9], wrist=0 * PIXELS, spare=0 * PIXELS)
    assert convert("numpy", source, "rlds", "--format", "rlds") == 0
    for one in (source, "rlds"):
        assert convert("auto", one, out, "--require-camera", "*", "--overwrite") == 0
        assert first_of("id", out) == [1, 2]


def test_a_key_with_dots_is_shown_with_slashes(tmp_path, out, capsys):
    source = write_lerobot(tmp_path / "in", "v2.1", [2])
    assert convert("lerobot", source, out, "--rotate", f"{CAMERA}=180") == 1
    assert f"write '{TOP}'" in capsys.readouterr().err


def test_lists_from_spreadsheets(tmp_path):
    def read(contents):
        return episode_lists.read(str(write(tmp_path / "a.csv", contents)), {"train": 9}, "--x")[0]

    assert read("sep=;\nEpisode index\n3\n#NOTE\n5\n") == {"train": [3, 5]}
    with pytest.raises(ValueError, match="line 2: #REF!"):
        read("3\n#REF!\n")
    with pytest.warns(UserWarning, match="lists no episodes"):
        assert read("episode\n") == {"train": []}


def test_a_camera_may_be_absent_from_the_first_file(tmp_path, out):
    source = record(tmp_path / "in", range(3), wrist=PIXELS)
    record(source, [9])
    assert convert("numpy", source, out, "--require-camera", "wrist", "--workers", 1) == 0
    assert first_of("id", out) == [1, 2]


def test_only_the_same_edits_resume(days, tmp_path, monkeypatch):
    source = record(tmp_path / "in", range(4), cam=PIXELS)
    table = write(tmp_path / "labels.csv", "episode,instruction\n0-3,a")
    flags = ["--shard-size", 1, "--instruction", table, "--on-error"]
    write(source / "4.npz", "broken")
    assert convert("numpy", source, "stopped", *flags, "raise") == 1
    read, names = numpy_source.read, []
    monkeypatch.setattr(numpy_source, "read", lambda h, o: names.append(h.origin) or read(h, o))

    def is_reused(*others):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("stopped", "out")
        names.clear()
        assert convert("numpy", source, "out", *flags, "skip", *others) == 0
        return "1.npz" not in names

    assert is_reused()
    for others in ("--exclude=3", "--episodes=0-2", "--rename=id=n", "--rotate=180"):
        assert not is_reused(others)
    assert not is_reused("--flip=vertical")
    write(table, "episode,instruction\n0,a\n1-3,b")
    assert not is_reused()
    assert first_of("language_instruction", tmp_path / "out") == ["a", "b", "b", "b"]
