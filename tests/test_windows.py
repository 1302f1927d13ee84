"""dlimp without what Python lacks on Windows. Its paths and file locks are not imitated."""

import importlib
import mmap
import os
import signal
import sys

import pytest
from factories import assert_same, table_of

import dlimp as dl
from dlimp._cli import main

UNIX_ONLY = {
    os: ["fork", "getpgrp", "killpg", "posix_fadvise", "pread", "setpgid"],
    mmap: ["MADV_WILLNEED", "MAP_SHARED", "PROT_READ"],
    signal: ["SIGKILL"],
}
REFUSAL = "needs Linux or macOS. On Windows, run dlimp in WSL 2"


@pytest.fixture
def windows(monkeypatch, builder):
    for module, names in UNIX_ONLY.items():
        for name in names:
            monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setenv("DLIMP_NATIVE", "0")


@pytest.fixture(scope="module")
def table_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    table_of(3, path=folder)
    return folder


def test_references_are_fetched(windows, builder):
    lazy, whole = (
        dl.DLataset.from_path(builder.data_dir, "val", shuffle=False, seed=0, lazy=is_lazy)
        for is_lazy in (True, False)
    )
    assert_same(list(lazy.fetch().iterator()), list(whole.iterator()))


def test_the_demo_runs_and_the_benchmark_is_refused(windows, builder, capsys):
    importlib.reload(importlib.import_module("dlimp._cli.measuring"))
    assert main(["demo", str(builder.data_dir), "--seconds", "0.1"]) == 0
    assert main(["bench", str(builder.data_dir)]) == 1
    assert f"dlimp bench {REFUSAL}" in capsys.readouterr().err


def test_tables_are_refused_before_any_work(windows, table_folder, tmp_path):
    with pytest.raises(OSError, match=f"frame table {REFUSAL}"):
        table_of(3, path=tmp_path / "table")
    assert not list(tmp_path.iterdir())
    with pytest.raises(OSError, match=f"frame table {REFUSAL}"):
        dl.FrameTable.open(table_folder)


def test_writing_works_but_not_on_the_direct_runner(windows, tmp_path):
    episodes = [{"x": [1, 2]}, {"x": [3]}]
    with pytest.raises(OSError, match=f"DirectRunner {REFUSAL}"):
        dl.write_tfrecords(episodes, tmp_path, load=dict, runner="DirectRunner", workers=0)
    dl.write_tfrecords(episodes, tmp_path, workers=0)
    written = dl.DLataset.from_path(tmp_path, shuffle=False).iterator()
    assert [episode["x"].tolist() for episode in written] == [[1, 2], [3]]
