"""ROS bags: which message each step takes, and what it becomes."""

import contextlib
import io
import sqlite3
import struct
import sys

import numpy as np
import pytest
from factories import encode, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image
from recordings import Bag, decoded

import dlimp as dl
from dlimp._base.sources import Options
from dlimp._formats.opening import open_dataset

highlevel = pytest.importorskip("rosbags.highlevel")
typesys = pytest.importorskip("rosbags.typesys")
mcap = pytest.importorskip("mcap.writer")
zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
pytestmark = pytest.mark.filterwarnings("ignore:.*start or end are left out")


def read(path, topics, **options):
    (episode,) = dl.DLataset.from_path(path, topics=topics, **options).iterator()
    return episode


def test_the_real_bag(real_data):
    path, logged = real_data / "raw/rosbag", {"/imu/data": [], "/joint_states": []}
    with highlevel.AnyReader([path]) as bag:
        for connection, time, data in bag.messages():
            logged[connection.topic].append((time, bag.deserialize(data, connection.msgtype)))
    topics = {"state": "/joint_states", "turning": "/imu/data:angular_velocity"}
    episode = read(path, topics, reference="/joint_states")
    steps = [entry for entry in logged["/joint_states"] if entry[0] >= logged["/imu/data"][0][0]]
    assert len(episode["state"]) == len(steps) > 10
    for step, (time, joints) in enumerate(steps):
        assert_array_equal(episode["state"][step], joints.position[np.argsort(joints.name)])
        turning = [imu for at, imu in logged["/imu/data"] if at <= time][-1].angular_velocity
        assert episode["turning"][step].tolist() == [turning.x, turning.y, turning.z]
    names = dl.describe(path, topics=topics, rate=10)["names"]
    assert names == {"state": sorted(joints.name), "turning": ["x", "y", "z"]}
    with pytest.raises(ValueError, match=r"/imu/data \(sensor_msgs/msg/Imu, 49.5 Hz\)"):
        dl.DLataset.from_path(path)


@settings(max_examples=10)
@given(
    st.sampled_from(["ros1", "sqlite3", "mcap"]), *[st.sets(st.integers(1, 400), max_size=9)] * 2
)
def test_a_step_takes_the_latest_message_by_then(tmp_path_factory, kind, ticks, others):
    bag, ticks, others = Bag(kind), sorted({0, *ticks}), sorted({0, *others})
    for tick in ticks:
        bag.add(tick / 100, "/tick", "std_msgs/Int64", data=tick)
    for other in others:
        bag.add(other / 100, "/other", "std_msgs/Int64", data=other)
    options = Options(topics={"x": "/other"}, reference="/tick", max_age=5)
    source = open_dataset(bag.write(tmp_path_factory.mktemp("bag") / "x"), None, options).source()
    expected = [max(other for other in others if other <= tick) for tick in ticks]
    assert source.read(0, ["x"]).columns[0].rows.tolist() == expected


def test_a_rate_and_a_message_that_is_too_old(tmp_path):
    bag = Bag("mcap")
    bag.add(0, "/task", "std_msgs/String", data="lift")
    for tenth in (0, 1, 2, 7, 8):
        bag.joints(tenth / 10, a=tenth)
    path, topics = bag.write(tmp_path / "x"), {"q": "joints", "language_instruction": "/task"}
    with pytest.raises(ValueError, match=r"step 3 .* /joints is 0.400 s old.* max_age=\."):
        read(path, topics, rate=5)
    episode = read(path, topics, rate=5, max_age=0.5)
    assert episode["q"].ravel().tolist() == [0, 2, 2, 2, 8]
    assert episode["language_instruction"].tolist() == [b"lift"] * 5


def test_joints_go_by_name(tmp_path):
    bag = Bag("ros1")
    bag.joints(0, joint10=3, joint1=1, joint2=2)
    bag.joints(0.1, joint2=5, joint10=6, joint1=4)
    episode = read(bag.write(tmp_path / "x"), {"q": "/joints", "v": "/joints:velocity"}, rate=10)
    assert episode["q"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert episode["v"].tolist() == [[10, 20, 30], [40, 50, 60]]
    bag.joints(0.2, finger=0, joint1=4, joint2=5)
    with pytest.raises(ValueError, match="same joints"):
        read(bag.write(tmp_path / "y"), {"q": "/joints"}, rate=10)


def raw_image(bag, topic, encoding, data, height, width, step):
    size = {"height": height, "width": width, "step": step, "is_bigendian": 0}
    bag.add(0, topic, "sensor_msgs/Image", encoding=encoding, data=np.uint8(data).ravel(), **size)


def compressed_image(bag, topic, described, data):
    data = np.frombuffer(data, "u1")
    bag.add(0, topic, "sensor_msgs/CompressedImage", format=described, data=data)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def mosaic_of(rgb, pattern):
    channels = np.reshape(["rgb".index(letter) for letter in pattern], (2, 2))
    channels = np.tile(channels, (len(rgb) // 2, rgb.shape[1] // 2))
    return np.take_along_axis(rgb, channels[..., None], 2)[..., 0]


def test_images(tmp_path):
    bag, colour, depth = Bag("ros1"), noise(18, 21, 3), noise(18, 21).astype(np.uint16) * 200
    bag.image(0, colour[..., ::-1], "bgr8", "/bgr", padding=1)
    bag.image(0, colour[..., ::-1], "8UC3", "/generic")
    bag.image(0, colour.astype(np.uint16) * 257, "rgb16", "/wide")
    bag.image(0, depth.astype(">u2"), "16UC1", "/depth")
    exact = {"bgr": colour, "generic": colour, "wide": colour, "depth": depth}

    # In BT.601, these are the Y, U and V of red, and of blue.
    (y, u, v), (y2, u2, v2) = (81, 90, 240), (41, 240, 110)
    raw_image(bag, "/yuyv", "yuv422_yuy2", [[y, u, y, v, y2, u2, y2, v2]] * 2, 2, 4, 8)
    raw_image(bag, "/uyvy", "yuv422", [[u, y, v, y, u2, y2, v2, y2, 0]] * 2, 2, 4, 9)
    raw_image(bag, "/nv21", "nv21", [y, y, y2, y2] * 2 + [v, u, v2, u2], 2, 4, 4)
    halves = np.uint8([[[254, 0, 0]] * 2 + [[0, 0, 255]] * 2] * 2)
    exact |= dict.fromkeys(["yuyv", "uyvy", "nv21"], halves)

    # Bilinear demosaicing restores a ramp, apart from its border.
    rows, columns = np.mgrid[:6, :8, :1][:2]
    ramp, patterns = (
        np.uint8(rows * 8 + columns * 4 + [150, 70, 0]),
        ["rggb", "bggr", "gbrg", "grbg"],
    )
    for pattern in patterns:
        bag.image(0, mosaic_of(ramp, pattern), f"bayer_{pattern}8", f"/{pattern}")
    compressed_image(bag, "/packed", "bayer_grbg8; png compressed ", png(mosaic_of(ramp, "grbg")))

    jpeg, inverse = encode(colour, "JPEG"), np.uint16([[0, 12], [22, 42]])
    compressed_image(bag, "/jpeg", "rgb8; jpeg compressed bgr8", jpeg)
    header = struct.pack("<iff", 0, 40, 2)
    compressed_image(bag, "/float_depth", "32FC1; compressedDepth png", header + png(inverse))

    topics = {key: key for key in (*exact, *patterns, "packed", "jpeg", "float_depth")}
    with pytest.warns(UserWarning, match="ambiguous") as said:
        episode = read(bag.write(tmp_path / "x"), topics, rate=1)
    assert [str(w.message).split()[1] for w in said if "bgr=" in str(w.message)] == ["/generic"]
    for key, expected in exact.items():
        assert_array_equal(decoded(episode[key])[0], expected, key)
    for key in (*patterns, "packed"):
        assert_array_equal(decoded(episode[key])[0, 1:-1, 1:-1], ramp[1:-1, 1:-1], key)
    assert episode["jpeg"][0] == jpeg
    assert_array_equal(decoded(episode["float_depth"]).view("<f4").ravel(), [np.nan, 4, 2, 1])


@pytest.mark.parametrize("described", ["rgb8; jpeg compressed rgb8", "rgb8; jpeg compressed"])
def test_a_format_that_leaves_the_colours_open(tmp_path, described):
    compressed_image(bag := Bag("mcap"), "/camera", described, encode(noise(8, 8, 3), "JPEG"))
    with pytest.warns(UserWarning, match=f"'{described}', which is ambiguous.*'image'.* bgr="):
        dl.DLataset.from_path(bag.write(tmp_path / "x"), topics={"image": "/camera"}, rate=1)


@pytest.mark.parametrize(
    "encoding, size, step, message",
    [
        ("rgb8", 72, 6, "a step of 6 bytes, but a row takes 18"),
        ("16UC1", 48, 6, "a step of 6 bytes, but a row takes 12"),
        ("rgb8", 96, 18, "96 bytes of data, but its step of 18 makes 72"),
        ("rgb8", 60, 18, "60 bytes of data"),
        ("32FC3", 288, 72, "the encoding '32FC3'.*/camera:data"),
    ],
)
def test_images_that_are_refused(tmp_path, encoding, size, step, message):
    raw_image(bag := Bag("mcap"), "/camera", encoding, noise(size), 4, 6, step)
    with pytest.raises(ValueError, match=f"run.*/camera.* {message}"):
        dl.DLataset.from_path(bag.write(tmp_path / "run"), topics={"image": "/camera"}, rate=1)


def moving(kind, first=0):
    bag = Bag(kind)
    for second in range(3):
        bag.joints(second, a=first + second)
        bag.image(second, np.full((8, 8, 3), first + second, np.uint8))
    return bag


def write_mcap(bag, path, **options):
    """Through MCAP's own writer, as `mcap convert` does for ROS 1."""
    is_ros1 = bag.kind == "ros1"
    profile, encoding = ("ros1", "ros1") if is_ros1 else ("", "cdr")
    serialize = bag.store.serialize_ros1 if is_ros1 else bag.store.serialize_cdr
    with open(path, "wb") as file:
        writer, channels = mcap.Writer(file, chunk_size=300, **options), {}
        writer.start(profile)
        other = writer.register_schema("foxglove.Log", "protobuf", b"\xff\xfe")
        writer.add_message(writer.register_channel("/log", "protobuf", other), 10**18, b"\1", 0)
        for time, topic, message in bag.messages:
            kind = message.__msgtype__
            if topic not in channels:
                text = bag.store.generate_msgdef(kind, 2 - is_ros1)[0].encode()
                name = kind.replace("/msg/", "/") if is_ros1 else kind
                schema = writer.register_schema(name, f"ros{2 - is_ros1}msg", text)
                channels[topic] = writer.register_channel(topic, encoding, schema)
            writer.add_message(channels[topic], time, bytes(serialize(message, kind)), time)
        writer.finish()
    return path


def run_sql(folder, *statements):
    with contextlib.closing(sqlite3.connect(next(folder.glob("*.db3")))) as database, database:
        database.create_function("zstd", 1, zstd.compress)
        for statement in statements:
            database.execute(statement)


def mark_compressed(folder, mode):
    """As `ros2 bag record --compression-mode` leaves it."""
    text = (folder / "metadata.yaml").read_text()
    text = text.replace("compression_format: ''", "compression_format: zstd")
    text = text.replace("compression_mode: ''", f"compression_mode: {mode}")
    if mode == "FILE":
        (file,) = (file for file in folder.iterdir() if file.suffix != ".yaml")
        file.with_name(f"{file.name}.zstd").write_bytes(zstd.compress(file.read_bytes()))
        file.unlink()
        text = text.replace(file.name, f"{file.name}.zstd")
    (folder / "metadata.yaml").write_text(text)


def test_every_kind_of_file(tmp_path):
    moving("mcap", 0).write(tmp_path / "0/run.bag")
    mark_compressed(moving("sqlite3", 3).write(tmp_path / "1"), "FILE")
    mark_compressed(moving("mcap", 6).write(tmp_path / "2"), "FILE")
    for name, first in (("3", 9), ("4", 12)):
        folder = moving("sqlite3", first).write(tmp_path / name)
        run_sql(folder, "UPDATE messages SET data = zstd(data)")
        mark_compressed(folder, "MESSAGE")
    (tmp_path / "4/metadata.yaml").unlink()
    write_mcap(moving("ros1", 15), tmp_path / "5.mcap")
    write_mcap(moving("mcap", 18), tmp_path / "6.mcap", use_chunking=False)
    write_mcap(moving("ros1", 21), tmp_path / "7.mcap", index_types=mcap.IndexType.CHUNK)
    write_mcap(moving("ros1", 24), tmp_path / "8.mcap", use_statistics=False)
    options = {"topics": {"q": "/joints", "image": "/camera"}, "reference": "/camera"}
    episodes = list(dl.DLataset.from_path(tmp_path, shuffle=False, **options).iterator())
    assert np.ravel([episode["q"] for episode in episodes]).tolist() == [*range(27)]
    assert np.ravel([decoded(e["image"])[:, 0, 0, 0] for e in episodes]).tolist() == [*range(27)]
    for name in ("0/run.bag", "1", "2/2.mcap.zstd", "5.mcap"):
        assert dl.describe(tmp_path / name, **options)["num_frames"] == 3


def test_files_that_are_not_whole(tmp_path):
    def refuses(path, message):
        with pytest.raises(ValueError, match=message):
            dl.DLataset.from_path(path, topics={"q": "/joints"}, rate=1, format="rosbag")

    path = write_mcap(moving("ros1"), tmp_path / "cut.mcap")
    path.write_bytes(path.read_bytes()[:-50])
    refuses(path, "The end of cut.mcap is missing")
    mark_compressed(folder := moving("sqlite3").write(tmp_path / "packed"), "FILE")
    path = folder / "packed.db3.zstd"
    path.write_bytes(path.read_bytes()[:-50])
    refuses(folder, "packed cannot be read as a bag")
    path.unlink()
    refuses(folder, "packed.db3.zstd is missing")
    run_sql(
        folder := moving("sqlite3").write(tmp_path / "short"), "DELETE FROM messages WHERE id=1"
    )
    refuses(folder, "only 2 of its 3 messages on /joints")
    (tmp_path / "open.db3-wal").write_bytes(b"\1")
    refuses((folder / "short.db3").rename(tmp_path / "open.db3"), "last messages lie in .*-wal")


def with_franka(kind):
    bag = moving(kind)
    text = "uint8 MODE_IDLE=1\nfloat64[2] O_T_EE\nfloat64 K\nfloat64[1] q\nuint8 MODE_MOVE=2\n"
    bag.store.register(typesys.get_types_from_msg(text, "franka_msgs/msg/FrankaState"))
    fields = {"O_T_EE": np.float64([1, 2]), "K": 3, "q": np.float64([4])}
    bag.add(0, "/franka", "franka_msgs/FrankaState", **fields)
    return bag


def test_fields_in_capitals_and_joints_without_names(tmp_path):
    for kind in ("ros1", "sqlite3", "mcap"):
        bag = with_franka(kind)
        fields = {"position": np.float64([7, 5, 6]), "velocity": np.zeros(0), "effort": np.zeros(0)}
        bag.add(0, "/nameless", "sensor_msgs/JointState", name=[], **fields)
        # A name that ends as a covariance's does may still hold a pose.
        text = "geometry_msgs/Point pose_with_covariance\nfloat64[1] covariance\nfloat64 z\n"
        bag.store.register(typesys.get_types_from_msg(text, "lab/msg/Seen"))
        point = bag.make("geometry_msgs/Point", x=1, y=2, z=3)
        bag.add(0, "/seen", "lab/Seen", pose_with_covariance=point, covariance=np.ones(1), z=4)
        bag.write(tmp_path / kind)
    topics = {"state": "/franka", "pose": "/franka:O_T_EE", "q": "/nameless", "seen": "/seen"}
    episodes = dl.DLataset.from_path(tmp_path, topics=topics, rate=1).iterator()
    found = [[episode[key][0].tolist() for key in topics] for episode in episodes]
    assert found == [[[1, 2, 3, 4], [1, 2], [7, 5, 6], [1, 2, 3, 4]]] * 3
    names = dl.describe(tmp_path, topics=topics, rate=1)["names"]
    assert names["state"] == ["O_T_EE[0]", "O_T_EE[1]", "K", "q[0]"]


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM message_definitions",
        "UPDATE message_definitions SET encoding = 'unknown', encoded_message_definition = '' "
        "WHERE topic_type LIKE 'franka%'",
    ],
)
def test_a_type_without_a_definition_matters_only_if_wanted(tmp_path, statement):
    run_sql(path := with_franka("sqlite3").write(tmp_path / "run"), statement)
    message = "run.* no definition of franka_msgs/msg/FrankaState.*ros2 bag convert.*topics="
    with pytest.raises(ValueError, match=message):
        dl.DLataset.from_path(path, topics={"state": "/franka"}, rate=1)
    assert dl.describe(path, topics={"q": "/joints"}, rate=1)["num_frames"] == 3


def test_a_fault_of_ours_is_not_taken_for_damage(tmp_path, monkeypatch):
    def fail(*_):
        raise SystemError("ours")

    path = moving("ros1").write(tmp_path / "x")
    monkeypatch.setattr("rosbags.rosbag1.Reader.open", fail)
    with pytest.raises(SystemError):
        dl.DLataset.from_path(path, topics={"q": "/joints"}, rate=1, on_error="skip")


@pytest.mark.parametrize(
    "topics, options, message",
    [
        ({"q": "/joint"}, {"rate": 1}, "no message on /joint. The topics .* /joints"),
        ({"q": "/joints:speed"}, {"rate": 1}, "no field 'speed'"),
        ({"q": "/joints:effort"}, {"rate": 1}, "0 values of 'effort' for 1 .*:position"),
        ({"q": "/joints"}, {}, "either reference=topic or rate=. The topics"),
        ({"q": "/joints"}, {"rate": 0}, "above 0"),
    ],
)
def test_mistakes(tmp_path, topics, options, message):
    bag = Bag("sqlite3")
    bag.joints(0, a=1)
    with pytest.raises(ValueError, match=message):
        read(bag.write(tmp_path / "x"), topics, **options)


@pytest.mark.parametrize("timing", [{"rate": 10}, {"reference": "/joints"}])
def test_a_topic_that_begins_late_is_named(tmp_path, timing):
    bag = Bag("mcap")
    for tenth in range(30):
        bag.joints(tenth / 10, a=tenth)
    bag.add(2.8, "/task", "std_msgs/String", data="lift")
    with pytest.warns(UserWarning, match=r"first 2.8 s .* since /task begins"):
        episode = read(bag.write(tmp_path / "x"), {"q": "/joints", "task": "/task"}, **timing)
    assert episode["q"].ravel().tolist() == [28, 29]


def test_a_field_of_the_header(tmp_path):
    bag = Bag("mcap")
    bag.joints(0, a=1), bag.image(0, noise(8, 8, 3))
    topics = {"a": "/joints:header.stamp", "b": "/camera:header.stamp.sec"}
    episode = read(bag.write(tmp_path / "x"), topics, rate=1)
    assert (episode["a"].tolist(), episode["b"].tolist()) == ([[0, 0]], [0])


def test_transforms_go_by_their_frames(tmp_path):
    bag = Bag("mcap")

    def add(seconds, **places):
        time = bag.make("builtin_interfaces/Time", sec=0, nanosec=0)
        header = bag.make("std_msgs/Header", stamp=time, frame_id="base")
        turn = bag.make("geometry_msgs/Quaternion", x=0, y=0, z=0, w=1)
        stamped = []
        for frame, x in places.items():
            place = bag.make("geometry_msgs/Vector3", x=x, y=0, z=0)
            move = bag.make("geometry_msgs/Transform", translation=place, rotation=turn)
            fields = {"header": header, "child_frame_id": frame, "transform": move}
            stamped.append(bag.make("geometry_msgs/TransformStamped", **fields))
        bag.add(seconds, "/tf", "tf2_msgs/TFMessage", transforms=stamped)

    add(0, hand=1, camera=5), add(1, camera=6, hand=2)
    poses = read(bag.write(tmp_path / "x"), {"tf": "/tf"}, rate=1)["tf"]
    assert poses[:, [0, 7]].tolist() == [[5, 1], [6, 2]]
    add(2, camera=7, foot=3)
    with pytest.raises(ValueError, match="same joints or frames"):
        read(bag.write(tmp_path / "y"), {"tf": "/tf"}, rate=1)
