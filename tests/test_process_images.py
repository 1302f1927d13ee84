import numpy as np
import pytest
import tensorflow as tf
from factories import OPENVLA, assert_same, encode, gap, in_graph, noise
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dlimp as dl
from dlimp import transforms as T
from dlimp.augmentations import AUGMENT_OPS

IMAGE = noise(40, 48, 3)
PNG = encode(IMAGE)
SEED = np.int32([3, 4])


def crop_only(low, high):
    crop = {"scale": [low, high], "ratio": [1, 1]}
    return {"random_resized_crop": crop, "augment_order": ["random_resized_crop"]}


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_without_augmentation_it_decodes_and_resizes(kernels, kind):
    encoded = encode(IMAGE, kind)
    decoded = tf.io.decode_image(encoded)
    expected = np.clip(tf.image.resize(decoded, (17, 30), "lanczos3", antialias=True), 0, 255)
    assert gap(T.process_images({"image": encoded}, size=(17, 30))["image"], expected) <= 1
    assert gap(T.process_images({"image": decoded}, size=(17, 30))["image"], expected) <= 1
    assert gap(T.process_images({"image": encoded})["image"], decoded) == 0


@given(scale=st.floats(0.1, 1), size=st.tuples(st.integers(4, 70), st.integers(4, 70)))
def test_evaluation_takes_the_central_crop_as_pillow_does(kernels, scale, size):
    config = OPENVLA | {
        "random_resized_crop": {"scale": [scale - 0.05, scale + 0.05], "ratio": [0.5, 2]}
    }
    result = T.process_images({"image": PNG}, size=size, augment=config, train=False)["image"]
    margin = (1 - scale**0.5) / 2
    box = (48 * margin, 40 * margin, 48 * (1 - margin), 40 * (1 - margin))
    planes = [Image.fromarray(IMAGE[..., c].astype(np.float32)) for c in range(3)]
    expected = np.stack([plane.resize(size[::-1], Image.LANCZOS, box) for plane in planes], -1)
    assert gap(result, np.clip(expected, 0, 255)) <= 1


@given(seed=st.integers(0, 9999), size=st.tuples(st.integers(1, 70), st.integers(1, 70)))
def test_the_twin_draws_the_same(seed, size):
    def run(native):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DLIMP_NATIVE", native)
            frame = {"image": PNG, "_seed": [seed, 0]}
            return T.process_images(frame, size=size, augment=OPENVLA)["image"]

    assert gap(run("1"), run("0")) <= 2


def test_training_crops_have_the_asked_size_and_move(kernels):
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[None, :, None], (16, 256, 3))
    starts = []
    for number in range(20):
        frame = {"image": encode(ramp), "_seed": [number, 0]}
        row = T.process_images(frame, size=(4, 128), augment=crop_only(0.25, 0.25))["image"][
            0, :, 0
        ]
        assert gap(row - row[0], np.arange(128)) <= 1
        starts.append(int(row[0]))
    assert min(starts) < 32 and max(starts) > 96


def test_the_graph_resamples_once():
    traced = tf.function(
        lambda image: T.process_images({"image": image}, size=(8, 8), augment=OPENVLA)
    ).get_concrete_function(tf.TensorSpec([40, 48, 3], tf.uint8))
    resamplers = ("DlimpAugment", "DlimpRender", "ScaleAndTranslate", "CropAndResize")
    assert sum(op.type in resamplers for op in traced.graph.get_operations()) == 1


def test_windows_share_a_draw_and_padding_stays_zero(kernels):
    def process(images, seeds):
        return T.process_images({"image": images, "_seed": seeds}, size=(9, 9), augment=OPENVLA)[
            "image"
        ]

    seeds = np.int32([[3, 4], [3, 5]])
    first, second = (process(PNG, seed) for seed in seeds)
    assert gap(first, second) > 2
    windows = [[PNG, b"", PNG], [b"", b"", PNG]]
    expected = np.array([[first, 0 * first, first], [0 * first, 0 * first, second]])
    assert_same(process(windows, seeds), expected)
    assert_same(in_graph(process, windows, seeds, shapes=[[None, 3], [None, 2]]), expected)
    assert_same(in_graph(process, b"", SEED, shapes=[[], [2]]), 0 * first)
    assert process(tf.zeros([0], tf.string), SEED).shape == (0, 9, 9, 3)
    unseeded = T.process_images({"image": [PNG, PNG]}, augment=OPENVLA)["image"]
    assert_same(unseeded[0], unseeded[1])


def test_static_shapes_from_any_source():
    frames = dl.DLataset.from_tensors({"image": [PNG, encode(IMAGE[:9, :, 0])]})
    processed = frames.map(lambda f: T.process_images(f, size=(5, 6), augment=OPENVLA))
    assert processed.element_spec["image"] == tf.TensorSpec([2, 5, 6, 3], tf.uint8)
    assert next(processed.iterator())["image"].shape == (2, 5, 6, 3)


def test_settings_and_draws_per_key():
    frame = {"obs": {"image": PNG, "wrist_image": PNG}, "goal": {"image": PNG}, "_seed": SEED}
    result = T.process_images(frame, augment=OPENVLA)
    assert gap(result["obs"]["image"], result["goal"]["image"]) == 0
    assert gap(result["obs"]["image"], result["obs"]["wrist_image"]) > 2

    result = T.process_images(
        frame, size={"*wrist*": (4, 5), "obs/*": (8, 9)}, augment={"obs/image": OPENVLA}
    )
    assert result["obs"]["image"].shape == (8, 9, 3)
    assert gap(result["obs"]["image"], T.resize_image(IMAGE, (8, 9))) > 2
    assert_same(result["obs"]["wrist_image"], T.resize_image(IMAGE, (4, 5)))
    assert_same(result["goal"]["image"], IMAGE)


def test_depth_moves_with_the_picture_and_keeps_its_values():
    y, x = np.mgrid[:40, :48]
    grey = (2 * y + 3 * x).astype(np.uint8)
    config = crop_only(0.3, 0.6)
    config["augment_order"] += ["random_flip_left_right", "random_rot90"]
    for number in range(6):
        frame = {
            "image": encode(grey),
            "depth": encode(grey.astype(np.uint16) * 200),
            "_seed": [number, 0],
        }
        result = T.process_images(
            frame, ["image", "depth"], size=(16, 16), augment=config, keys_identical=True
        )
        assert result["depth"].dtype == tf.uint16
        assert gap(result["depth"].numpy() / 200, result["image"][..., :1]) <= 2


def test_a_users_op_runs_in_training_only(monkeypatch):
    monkeypatch.setitem(AUGMENT_OPS, "invert", lambda image, seed: 1 - image)
    config = {"augment_order": ["invert"]}
    assert_same(T.process_images({"image": PNG}, augment=config)["image"], 255 - IMAGE)
    assert_same(T.process_images({"image": PNG}, augment=config, train=False)["image"], IMAGE)


@pytest.mark.parametrize(
    ("frame", "arguments", "message"),
    [
        ({"rgb": PNG}, {}, r"matches no key.*\['rgb'\]"),
        ({"image": PNG}, {"size": {"wrist": (4, 4)}}, "'wrist' in `size`"),
        ({"image": PNG}, {"size": 4.5}, "size must be"),
        ({"image": PNG}, {"augment": {"augment_order": "random_hue"}}, "augment_order"),
        ({"image": IMAGE.astype(np.float32)}, {}, "Convert it to uint8"),
        (
            {"image": PNG},
            {"size": (4, 6), "augment": {"augment_order": ["random_rot90"]}},
            "square",
        ),
        ({"image_path": b"a.png"}, {}, "Key image_path"),
    ],
)
def test_mistakes_raise(frame, arguments, message):
    with pytest.raises(ValueError, match=message):
        T.process_images(frame, **arguments)
