import importlib
import os

import pytest
import tensorflow as tf
from factories import counting

torch = (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("torch")

from dlimp.torch import IterableDataset  # noqa: E402


def test_yields_torch_tensors():
    batches = counting(3).flatten().map(lambda f: {"x": f["x"], "name": "a"}).batch(2)
    loader = torch.utils.data.DataLoader(IterableDataset(batches), batch_size=None)
    for _ in range(2):
        first, last = loader
        assert torch.equal(first["x"], torch.tensor([0, 1])) and last["name"] == [b"a"]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_are_refused(start_method):
    loader = torch.utils.data.DataLoader(
        IterableDataset(counting(3)), num_workers=2, multiprocessing_context=start_method
    )
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(loader)


def test_it_has_a_length_only_if_that_is_known():
    frames = counting(5).flatten()
    known = frames.apply(tf.data.experimental.assert_cardinality(5)).batch(2)
    assert len(torch.utils.data.DataLoader(IterableDataset(known), batch_size=None)) == 3
    assert len(list(IterableDataset(dataset=known))) == 3
    for unknown in (frames, known.repeat()):
        assert not hasattr(IterableDataset(unknown), "__len__")
