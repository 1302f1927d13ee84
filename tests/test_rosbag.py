"""ROS bags: which message each step takes, and what it becomes."""

import numpy as np
import pytest
from factories import encode, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from recordings import Bag, decoded

import dlimp as dl
from dlimp._base.sources import Options
from dlimp._formats.opening import open_dataset

highlevel = pytest.importorskip("rosbags.highlevel")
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


@settings(max_examples=20)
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
    with pytest.raises(ValueError, match=r"step 3 .* /joints is 0.400 s old.*max_age"):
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


@pytest.mark.parametrize("kind", ["ros1", "mcap"])
def test_images(tmp_path, kind):
    bag, colour, depth = Bag(kind), noise(18, 21, 3), noise(18, 21).astype(np.uint16) * 200
    bag.image(0, colour[..., ::-1], "bgr8", "/bgr", padding=1)
    bag.image(0, depth.astype(">u2"), "16UC1", "/depth")
    jpeg = encode(colour, "JPEG")
    bag.add(
        0, "/jpeg", "sensor_msgs/CompressedImage", format="jpeg", data=np.frombuffer(jpeg, "u1")
    )
    episode = read(bag.write(tmp_path / "x"), {k: k for k in ("bgr", "depth", "jpeg")}, rate=1)
    assert_array_equal(decoded(episode["bgr"])[0], colour)
    assert_array_equal(decoded(episode["depth"])[0], depth)
    assert episode["jpeg"][0] == jpeg


@pytest.mark.parametrize(
    "topics, options, message",
    [
        ({"q": "/joint"}, {"rate": 1}, "no message on /joint. The topics .* /joints"),
        ({"q": "/joints:speed"}, {"rate": 1}, "no field 'speed'"),
        ({"q": "/joints:effort"}, {"rate": 1}, "0 values of 'effort' for 1 joints"),
        ({"q": "/joints"}, {}, "either reference"),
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
