"""The manual builds as a site, and has every public name. Released names keep their arguments."""

import ast
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import dlimp as dl

ROOT = Path(__file__).parents[1]
MODULES = ["", ".utils", ".augmentations", ".transforms", ".transforms.goal_relabeling", ".jax"]

WITH_TORCH = ("dlimp.torch", "dlimp.lerobot")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build is strict, so a broken link or a page outside the navigation fails it."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


def test_the_site_has_the_readme_and_the_examples(site):
    assert 'href="tutorial.html"' in (site / "index.html").read_text()
    assert 'href="examples/cotrain.html"' in (site / "recipes.html").read_text()
    assert "with_statistics" in (site / "examples/cotrain.html").read_text()


def test_the_reference_has_an_entry_for_every_public_name(site):
    entries = re.findall(r'<h\d id="(dlimp\.[\w.]+)"', (site / "reference.html").read_text())
    # Some are offered in two modules, and have their entry in one.
    documented = [pkgutil.resolve_name(e) for e in entries if not e.startswith(WITH_TORCH)]
    for module in (importlib.import_module(f"dlimp{name}") for name in MODULES):
        for name in module.__all__:
            assert inspect.ismodule(value := getattr(module, name)) or value in documented, name
    for kind in (dl.DLataset, dl.FrameTable, dl.Loader, dl.Recipe, dl.Statistics):
        for name in vars(kind):
            if name[0] != "_" and not hasattr(tf.data.Dataset, name):
                assert f"dlimp.{kind.__name__}.{name}" in entries
    # This module is read as text, since importing it needs PyTorch.
    (listed,) = re.findall(
        r"^__all__ = (\[.*?\])", (ROOT / "dlimp/torch.py").read_text(), re.M | re.S
    )
    offered = {f"dlimp.torch.{name}" for name in ast.literal_eval(listed)}
    assert "dlimp.torch.IterableDataset" in offered and offered <= set(entries)


def test_released_calls_keep_their_arguments():
    for line in (ROOT / "tests/fixtures/interface-v1.txt").read_text().splitlines():
        name, _, arguments = line.partition("(")
        value = pkgutil.resolve_name(name)
        if not arguments:
            continue
        released = ast.parse(f"def f({arguments}: ...").body[0].args
        now = inspect.signature(value).parameters
        positional = [argument.arg for argument in released.args]
        assert list(now)[: len(positional)] == positional, name
        defaults = dict(zip(positional[::-1], released.defaults[::-1], strict=False))
        defaults |= zip((a.arg for a in released.kwonlyargs), released.kw_defaults, strict=True)
        for key, default in defaults.items():
            assert default is None or now[key].default == ast.literal_eval(default), (name, key)
        for key in now.keys() - {*positional, *defaults}:
            is_variadic = now[key].kind.name.startswith("VAR")
            assert is_variadic or now[key].default is not now[key].empty, (name, key)
