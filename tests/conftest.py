import os

os.environ["NO_GCE_CHECK"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Only the mock of tests/mock_hub.py stands for the Hub. Nothing listens on this port.
os.environ.update(HF_ENDPOINT="http://127.0.0.1:9", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import gc
from fnmatch import fnmatchcase
from pathlib import Path

import hypothesis
import pytest
from factories import numbered_episodes, write_with_tfds
from forms import IS_LONG
from tensorflow_datasets.core.utils import gcs_utils

from dlimp import _native
from dlimp._base import notices

# Older TFDS releases ask Google Cloud Storage about every builder that is constructed.
gcs_utils._is_gcs_disabled = True

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """The collector would otherwise walk through all that TensorFlow has imported, many times."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Gives the mark `exhaustive` to the cases of a test that `exhaustive_but` does not name."""
    cases = yield
    if isinstance(cases, list) and (mark := cases[0].get_closest_marker("exhaustive_but")):
        for glob in mark.args:
            if not any(fnmatchcase(case.callspec.id, glob) for case in cases):
                ids = [case.callspec.id for case in cases]
                raise ValueError(f"{cases[0].originalname} has no case {glob!r}, but {ids}.")
        for case in cases:
            if not any(fnmatchcase(case.callspec.id, glob) for glob in mark.args):
                case.add_marker(pytest.mark.exhaustive)
    return cases


@pytest.fixture(autouse=True)
def forget_warnings_and_global_seed():
    import tensorflow as tf

    notices.forget()
    yield
    if tf.compat.v1.random.get_seed(None)[0] is not None:
        tf.random.set_seed(None)


@pytest.fixture(scope="module", autouse=True)
def grappler(request):
    """TensorFlow's graph optimiser takes a quarter of the time of a tiny pipeline.

    The short form runs it only in these modules, and in every process that a test starts.
    """
    import tensorflow as tf

    name = request.module.__name__.removeprefix("test_")
    is_on = IS_LONG or name in ("damage", "order", "process_images", "real_data", "service")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_on})


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("DLIMP_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no real data")
    return folder


@pytest.fixture(params=["native", "fallback"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("DLIMP_NATIVE", "1" if request.param == "native" else "0")
    if request.param == "native" and _native.reason_unused():
        if os.environ.get("CI"):
            pytest.fail(_native.reason_unused())
        pytest.skip(_native.reason_unused())
    return request.param


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    """23 training episodes in 4 shards and 5 for validation, written by TFDS."""
    splits = {"train": numbered_episodes(23), "val": numbered_episodes(5, first=100)}
    return write_with_tfds(tmp_path_factory.mktemp("tfds"), splits, shards=4)
