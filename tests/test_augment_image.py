import types

import numpy as np
import pytest
import tensorflow as tf
from factories import OPENVLA, gap, in_graph, noise
from hypothesis import given, settings
from hypothesis import strategies as st

from dlimp.augmentations import AUGMENT_OPS, augment_image, random_resized_crop


def interval(low, high):
    return st.tuples(st.floats(low, high), st.floats(0.01, 0.3)).map(lambda p: [p[0], p[0] + p[1]])


ARGUMENTS = {
    "random_resized_crop": st.fixed_dictionaries(
        {"scale": interval(0.05, 1), "ratio": interval(0.5, 2)}
    ),
    "random_brightness": st.tuples(st.floats(0, 0.5)),
    "random_contrast": interval(0, 1.7),
    "random_saturation": interval(0, 1.7),
    "random_hue": st.tuples(st.floats(0, 0.5)),
    "random_flip_left_right": st.just(()),
    "random_flip_up_down": st.just(()),
    "random_rot90": st.just(()),
}


@st.composite
def configs(draw):
    order = draw(st.lists(st.sampled_from(sorted(ARGUMENTS)), max_size=6))
    return {name: draw(ARGUMENTS[name]) for name in order} | {"augment_order": order}


def with_stock_ops(image, seed, config):
    """Ops that a user has replaced run one by one, as written, so no kernel of ours takes part."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLIMP_NATIVE", "0")
        for name, op in list(AUGMENT_OPS.items()):
            op = getattr(tf.image, f"stateless_{name}", op)
            patch.setitem(AUGMENT_OPS, name, lambda *args, op=op, **kwargs: op(*args, **kwargs))
        return augment_image(image, seed, **config)


@settings(max_examples=150)
@given(
    leading=st.sampled_from([(), (1,), (3,)]),
    sides=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    config=configs(),
    seed=st.tuples(st.integers(0, 2**31 - 1), st.integers(0, 9)),
)
def test_within_two_levels_of_stock(kernels, leading, sides, config, seed):
    image = noise(*leading, *sides, 3)
    augmented = augment_image(image, seed, **config)
    assert augmented.dtype == tf.uint8
    assert gap(augmented, with_stock_ops(image, seed, config)) <= 2


@given(config=configs(), seed=st.integers(0, 999))
def test_grey_acts_as_three_equal_channels_and_alpha_only_moves(kernels, config, seed):
    grey, alpha = noise(9, 13, 1), noise(9, 13, 1, seed=1)
    moves = [
        name
        for name in config["augment_order"]
        if "crop" in name or "flip" in name or "rot" in name
    ]
    moved = {name: config[name] for name in moves} | {"augment_order": moves}
    colour = with_stock_ops(np.tile(grey, 3), (seed, 0), config).numpy()
    moved_alpha = with_stock_ops(alpha, (seed, 0), moved)
    for count in (1, 3):
        image = np.tile(grey, count)
        assert gap(augment_image(image, (seed, 0), **config), colour[..., :count]) <= 2
        with_alpha = augment_image(np.concatenate([image, alpha], -1), (seed, 0), **config)
        assert gap(with_alpha, np.concatenate([colour[..., :count], moved_alpha], -1)) <= 2


@pytest.mark.exhaustive_but("native-*", "fallback-leading2")
@pytest.mark.parametrize("leading", [(), (2,), (2, 2)])
def test_unknown_shapes_and_ranks(kernels, leading):
    config = OPENVLA | {"augment_order": [*OPENVLA["augment_order"], "random_flip_left_right"]}
    image = noise(*leading, 20, 24, 3)
    for seed in ([0, 1], [0, 2], [0, 3]):
        expected = augment_image(image, seed, **config)
        result = in_graph(
            lambda x, s: augment_image(x, s, **config), image, seed, shapes=[None, [2]]
        )
        assert gap(result, expected) <= 1


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.float64, tf.uint16])
def test_the_dtype_is_kept(kernels, dtype):
    image = noise(16, 16, 3)
    unit = tf.image.convert_image_dtype(image, tf.float32)
    result = augment_image(tf.image.convert_image_dtype(unit, dtype), (1, 2), **OPENVLA)
    assert result.dtype == dtype
    levels = tf.image.convert_image_dtype(result, tf.float32) * 255
    assert gap(levels, augment_image(image, (1, 2), **OPENVLA)) <= 1


def test_seeds(kernels):
    image = noise(16, 16, 3)
    expected = augment_image(image, (1, 2), **OPENVLA)
    for seed in ([1, 2], np.uint32([1, 2]), tf.constant([1, 2], tf.int64)):
        assert gap(augment_image(image, seed, **OPENVLA), expected) == 0
    assert gap(augment_image(image, (2, 1), **OPENVLA), expected) > 2
    assert gap(augment_image(image, **OPENVLA), augment_image(image, **OPENVLA)) > 2


def test_crop_boxes_follow_the_stated_distribution():
    ramps = np.stack(np.meshgrid(*[np.linspace(0, 1, 9)] * 2, indexing="ij"), -1)
    crops = random_resized_crop(np.tile(ramps, (4000, 1, 1, 1)), (0.2, 0.4), (0.5, 2), (0, 0))
    starts, sides = crops[:, 0, 0].numpy(), (crops[:, -1, -1] - crops[:, 0, 0]).numpy()
    quantiles = np.column_stack(
        [
            (sides.prod(1) - 0.2) / 0.2,
            (np.log2(sides[:, 1] / sides[:, 0]) + 1) / 2,
            starts / (1 - sides),
        ]
    )
    assert gap(np.sort(quantiles, 0), np.linspace([0] * 4, [1] * 4, 4000)) < 0.03
    assert gap(np.corrcoef(quantiles.T), np.eye(4)) < 0.06


def test_draws_of_different_ops_are_independent(kernels):
    image = np.float32([[0.4, 0.6], [0.45, 0.55]])[..., None]
    order = [
        "random_brightness",
        "random_contrast",
        "random_flip_left_right",
        "random_flip_up_down",
    ]

    def observe(number):
        result = augment_image(
            image,
            [number, 0],
            random_brightness=[0.1],
            random_contrast=[0.5, 1.5],
            augment_order=order,
        )[..., 0]
        steps = result[:, 1] - result[:, 0]
        flips = [tf.sign(steps[0]), tf.sign(abs(steps[0]) - abs(steps[1]))]
        return tf.stack([tf.reduce_mean(result), tf.math.reduce_std(result), *flips])

    draws = next(iter(tf.data.Dataset.range(2000).map(observe).batch(2000)))
    assert gap(np.corrcoef(np.transpose(draws)), np.eye(4)) < 0.08


def test_a_users_op_runs_as_written(kernels, monkeypatch):
    seen = []

    def shift(image, amount, *, seed):
        seen.append((image.numpy(), seed.numpy().tolist()))
        return image + amount

    monkeypatch.setitem(AUGMENT_OPS, "shift", shift)
    image = noise(8, 8, 3)
    # Like ml_collections' ConfigDict, this has keys without being a Mapping.
    arguments = type("Config", (), {"keys": lambda _: ["amount"], "__getitem__": lambda *_: 0.2})()
    result = augment_image(image, (0, 0), shift=arguments, augment_order=["shift", "shift"])
    assert gap(result, np.minimum(image + 102.0, 255)) == 0
    assert gap(seen[0][0], image / 255) < 1e-6 and seen[1][0].max() == 1
    assert seen[0][1] != seen[1][1]


def test_argument_spellings():
    def run(arguments):
        order = ["random_brightness"]
        return augment_image(
            noise(4, 4, 3), (0, 1), random_brightness=arguments, augment_order=order
        )

    for arguments in (0.3, (0.3,), types.MappingProxyType({"max_delta": 0.3}), [tf.Variable(0.3)]):
        assert gap(run(arguments), run([0.3])) <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"augment_order": "random_hue"}, "augment_order must"),
        ({"augment_order": ["random_blur"]}, "Unknown augmentation 'random_blur'"),
        ({"random_rot9": [], "augment_order": ["random_rot90"]}, "Did you mean 'random_rot90'"),
        ({"image": np.full((4, 4, 3), -1.0)}, "normalise only after"),
        ({"random_hue": {"delta": 0.1}}, r"random_hue\(max_delta\)"),
        ({"random_hue": [0.7]}, "0 to 0.5"),
        ({"random_brightness": [np.nan]}, "finite"),
        ({"random_contrast": [1.2, 0.8]}, "low <= high"),
        ({"random_resized_crop": {"scale": 0.9, "ratio": [1, 1]}}, "scale must be two numbers"),
        ({"random_resized_crop": [[0, 1], [1, 1]]}, "above 0"),
        ({"seed": 3}, "pair of integers"),
        ({"seed": (0.5, 1.0)}, "pair of integers"),
        ({"image": np.full((4, 4, 3), 200.0)}, "Divide by 255"),
    ],
)
@pytest.mark.filterwarnings("ignore:dlimp. .* has arguments")
def test_mistakes_raise(change, message):
    with pytest.raises(ValueError, match=message):
        augment_image(**{"image": noise(4, 4, 3)} | OPENVLA | change)


def test_an_op_left_out_of_the_order_warns_once():
    with pytest.warns(UserWarning, match="'random_hue' has arguments") as caught:
        for _ in range(2):
            augment_image(noise(4, 4, 3), random_hue=[0.1], augment_order=[])
    assert len(caught) == 1
