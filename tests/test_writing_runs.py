"""The course of a write: workers, Beam, failures, resuming and overwriting."""

import contextlib
import errno
import functools
import importlib.util
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from factories import copy_of, firsts
from toy_episodes import calls, files_in, logged, recording

import dlimp as dl
from dlimp._base import storage

FIXTURES = Path(__file__).parent / "fixtures"


def write_rlds(episodes, path, **options):
    return dl.write_rlds(episodes, path, name="arm", **options)


@pytest.fixture(params=[dl.write_tfrecords, write_rlds], ids=["tfrecords", "rlds"])
def write(request):
    return functools.partial(request.param, shard_episodes=2, workers=0, progress=False)


def ids(folder):
    load = dl.DLataset.from_rlds if (folder / "arm").exists() else dl.DLataset.from_tfrecords
    return firsts(load(folder, shuffle=False), "traj_metadata/id")


def clean_run(write, tmp_path, numbers, **options):
    write(numbers, tmp_path / "clean", **{"load": recording, "overwrite": True} | options)
    return files_in(tmp_path / "clean")


def failing_at(bad):
    return lambda number: recording(number) if number != bad else 1 / 0


def stop_at(bad, write, folder, **options):
    with pytest.raises(ValueError, match=rf"Episode {bad} \({bad}\): ZeroDivisionError"):
        write(range(7), folder, load=failing_at(bad), **options)


def script(text, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-c", text, *map(str, arguments)], env=environment)


def test_output_does_not_depend_on_the_workers(write, tmp_path):
    expected = clean_run(write, tmp_path, range(9))
    write(range(9), tmp_path / "a", load=lambda n: logged(tmp_path / "log", n), workers=3)
    numbers, processes = calls(tmp_path / "log")
    assert numbers == list(range(9)) and os.getpid() not in processes
    write(map(recording, range(9)), tmp_path / "b", workers=3)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b") == expected


def test_few_episodes_are_held_at_once(tmp_path):
    def episodes():
        for number in range(30):
            written = len(list(tmp_path.glob(".*/*.shard")))
            assert number - written <= 6
            yield recording(number)

    dl.write_tfrecords(episodes(), tmp_path, workers=2, shard_episodes=1)
    assert len(files_in(tmp_path)) == 31


def test_a_script_needs_no_main_guard_and_no_tensorflow(tmp_path):
    (tmp_path / "convert.py").write_text("""
import sys, dlimp as dl
print("ran")
def load(number):
    return {"x": [number, "tensorflow" in sys.modules]}
dl.write_tfrecords(range(2), sys.argv[1], load=lambda number: load(number), workers=2)
assert "tensorflow" not in sys.modules
""")
    command = [sys.executable, tmp_path / "convert.py", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "ran\n" and "2/2" in result.stderr
    loaded = dl.DLataset.from_tfrecords(tmp_path / "out", shuffle=False)
    assert [t["x"].tolist() for t in loaded.iterator()] == [[0, 0], [1, 0]]


def test_an_error_in_a_worker_keeps_its_traceback(tmp_path):
    with pytest.raises(ValueError, match=r"Episode 1 \(1\): ZeroDivisionError") as error:
        dl.write_tfrecords(range(2), tmp_path, load=failing_at(1), workers=1)
    assert "in <lambda>" in str(error.value.__cause__)


def test_what_cannot_be_pickled_needs_no_workers(tmp_path):
    lock = threading.Lock()

    def load(handle):
        return {"x": [lock.locked(), handle.locked()]}

    with pytest.raises(TypeError, match="workers=0"):
        dl.write_tfrecords([lock], tmp_path, load=load)
    assert dl.write_tfrecords([lock], tmp_path, load=load, workers=0) == str(tmp_path)


def test_a_dead_worker_is_an_error_even_when_skipping(tmp_path):
    def load(number):
        return os.kill(os.getpid(), signal.SIGKILL) if number == 3 else recording(number)

    with pytest.raises(ChildProcessError, match=r"Episode 3 \(3\)"):
        dl.write_tfrecords(range(5), tmp_path, load=load, workers=1, on_error="skip")


def test_a_full_disk_is_an_error_and_loses_nothing(write, tmp_path, monkeypatch):
    def full_at_shard_1(path, mode):
        return open("/dev/full" if ".1.shard" in path else path, mode)

    write([recording(9)], tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"1\.shard") as error:
        patch.setattr(storage._LOCAL, "GFile", full_at_shard_1)
        write(map(recording, range(5)), tmp_path, overwrite=True, workers=2)
    assert error.value.errno == errno.ENOSPC and ids(tmp_path) == [9]


def test_a_killed_run_leaves_no_dataset_and_no_worker_and_resumes(tmp_path):
    out, log = tmp_path / "out", tmp_path / "log"
    text = """
import sys, time, dlimp as dl, toy_episodes
load = lambda n: time.sleep(100) if n == 5 else toy_episodes.recording(n)
dl.write_tfrecords(range(7), sys.argv[1], load=load, workers=2, shard_episodes=2)
"""
    with script(text, out) as process:
        try:
            while not list(out.glob(".*/1.json")):
                assert process.poll() is None
                time.sleep(0.05)
            workers = psutil.Process(process.pid).children()
            with pytest.raises(FileExistsError, match="Another process is writing"):
                dl.write_tfrecords([recording(0)], out)
        finally:
            process.kill()
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
    with pytest.raises(FileNotFoundError, match="has not finished"):
        ids(out)
    write = functools.partial(dl.write_tfrecords, shard_episodes=2, workers=0)
    write(range(7), out, load=functools.partial(logged, log))
    # The first is loaded to see that `load` still gives the same.
    assert calls(log)[0] == [0, 4, 5, 6]
    assert files_in(out) == clean_run(write, tmp_path, range(7))


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_stop_at_any_step_leaves_old_data_or_none_and_resumes(write, tmp_path, overwrites):
    """Each file that is moved or removed is one step, after which nothing more is done."""
    expected = clean_run(write, tmp_path, range(3))
    write(range(10, 15), tmp_path / "old", load=recording)
    old = files_in(tmp_path / "old")
    for stop in itertools.count():
        out, steps = tmp_path / str(stop), itertools.count()
        if overwrites:
            shutil.copytree(tmp_path / "old", out)

        def stopping(fn, *args, steps=steps, stop=stop, **kwargs):
            if next(steps) >= stop:
                raise KeyboardInterrupt
            return fn(*args, **kwargs)

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in ("rename", "remove", "rmtree"):
                patch.setattr(
                    storage._LOCAL, name, functools.partial(stopping, getattr(storage._LOCAL, name))
                )
            write(range(3), out, load=recording, overwrite=overwrites)
            break
        visible = {name: data for name, data in files_in(out).items() if "/." not in f"/{name}"}
        if visible not in (old, expected):
            with pytest.raises(FileNotFoundError, match="has not finished"):
                ids(out)
        write(range(3), out, load=recording, overwrite=overwrites or visible == expected)
        assert files_in(out) == expected, stop
    assert stop > 8


@pytest.mark.parametrize(
    "change",
    [
        {"numbers": [0, 1, 2, 9, 4, 5]},
        {"numbers": range(3)},
        {"load": lambda number: recording(number + 1)},
        {"jpeg_quality": 50},
        {"shard_episodes": 3},
    ],
)
def test_shards_of_another_write_are_not_reused(write, tmp_path, change):
    stop_at(5, write, tmp_path / "out")
    options = {"numbers": range(7), "load": recording} | change
    numbers = options.pop("numbers")
    write(numbers, tmp_path / "out", **options)
    assert files_in(tmp_path / "out") == clean_run(write, tmp_path, numbers, **options)


def test_an_input_file_that_changed_is_read_again(write, tmp_path):
    def load(path):
        return recording(int(path.read_text()))

    paths = [tmp_path / f"{n}.txt" for n in range(3)]
    for path, text in zip(paths, ["0", "1", "bad"], strict=True):
        path.write_text(text)
    with pytest.raises(ValueError, match=r"Episode 2 \(.*2\.txt\)"):
        write(paths, tmp_path / "out", load=load)
    paths[1].write_text("11")
    paths[2].write_text("2")
    write(paths, tmp_path / "out", load=load)
    assert ids(tmp_path / "out") == [0, 11, 2]


def test_a_generator_resumes_only_if_it_gives_the_same(write, tmp_path):
    out = tmp_path / "out"
    for numbers, error in [(range(7), ZeroDivisionError), ([0, 1, 2, 8, 4], ValueError)]:
        with pytest.raises(error):
            write(map(failing_at(5), numbers), out)
    [kept] = out.rglob("*.shard")
    inode = kept.stat().st_ino
    write(map(recording, [0, 1, 2, 8, 4]), out)
    assert inode in [path.stat().st_ino for path in out.rglob("*")]
    assert files_in(out) == clean_run(write, tmp_path, [0, 1, 2, 8, 4])


@pytest.mark.filterwarnings("ignore:dlimp. Skipped")
def test_skips_are_resumed_only_by_a_run_that_skips(write, tmp_path):
    def interrupted(number):
        return sys.exit() if number == 6 else failing_at(3)(number)

    for name in ("skip", "raise"):
        with pytest.raises(SystemExit):
            write(range(7), tmp_path / name, load=interrupted, on_error="skip")
        write(range(7), tmp_path / name, load=recording, on_error=name)
    assert files_in(tmp_path / "raise") == clean_run(write, tmp_path, range(7))
    skipping = {"load": failing_at(3), "on_error": "skip"}
    assert files_in(tmp_path / "skip") == clean_run(write, tmp_path, range(7), **skipping)


@pytest.mark.parametrize(("version", "expected"), [(1, [0, 1, 2]), (2, [0, 2])])
def test_a_stored_draft_resumes_or_starts_over(tmp_path, version, expected):
    shutil.copytree(FIXTURES / f"draft-v{version}", tmp_path / ".dlimp-unfinished")
    loaded = []
    load = lambda number: loaded.append(number) or {"x": [number, 7]}  # noqa: E731
    dl.write_tfrecords(range(3), tmp_path, load=load, workers=0, shard_episodes=2)
    assert loaded == expected
    assert firsts(dl.DLataset.from_tfrecords(tmp_path, shuffle=False), "x") == [0, 1, 2]


@pytest.mark.exhaustive_but("rlds")
def test_overwriting_is_asked_for_and_waits_for_the_new_data(write, tmp_path):
    folder = Path(write(map(recording, range(10, 15)), tmp_path))
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        write([recording(0)], tmp_path)
    stop_at(5, write, tmp_path, overwrite=True)
    assert ids(tmp_path) == list(range(10, 15))
    write([recording(0)], tmp_path, overwrite=True)
    assert ids(tmp_path) == [0] and len(list(folder.glob("*.tfrecord*"))) == 1
    assert (folder / "notes.txt").read_text() == "mine"


def test_output_that_holds_the_input_is_refused(write, tmp_path):
    folder = Path(write([recording(0)], tmp_path / "out"))
    before = files_in(folder)
    (tmp_path / "link").symlink_to(folder)
    shard = next((tmp_path / "link").glob("*.tfrecord*"))
    for handle in (str(folder), shard, {"file": str(shard), "demo": 3}):
        with pytest.raises(ValueError, match="is or holds the input"):
            write([handle], tmp_path / "out", load=recording, overwrite=True)
    load = dl.DLataset.from_rlds if folder.name == "1.0.0" else dl.DLataset.from_tfrecords
    with pytest.raises(ValueError, match="is or holds the input"):
        write(load(folder).map(dict), tmp_path / "out", overwrite=True)
    assert files_in(folder) == before


def test_splits_share_their_fields_and_are_replaced_alone(tmp_path):
    write_rlds([recording(0)], tmp_path)
    write_rlds([recording(1)], tmp_path, split="val")
    with pytest.raises(ValueError, match=r"'observation/image' .* the dataset's other splits"):
        write_rlds([recording(2)], tmp_path, resize=(8, 8), overwrite=True)
    write_rlds([recording(3)], tmp_path, overwrite=True)
    assert firsts(dl.DLataset.from_rlds(tmp_path, "all", False), "traj_metadata/id") == [3, 1]


def test_other_datasets_are_left_alone(builder, tmp_path):
    folder, _ = copy_of(builder, tmp_path / "robot" / "1.0.0")
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="write_rlds did not write"):
        dl.write_rlds([recording(0)], tmp_path, name="robot", overwrite=True)
    with pytest.raises(FileExistsError, match="is a TFDS dataset"):
        dl.write_tfrecords([recording(0)], folder, overwrite=True)
    with pytest.raises(FileExistsError, match="is a file"):
        dl.write_tfrecords([recording(0)], folder / "features.json", overwrite=True)
    assert files_in(tmp_path) == before


needs_beam = pytest.mark.skipif(
    importlib.util.find_spec("apache_beam") is None and not os.environ.get("CI"), reason="no Beam"
)


@needs_beam
@pytest.mark.filterwarnings("ignore:dlimp. Skipped")
def test_beam_processes_write_the_same_bytes(tmp_path):
    def load(number):
        return logged(tmp_path / "log", number) | ({"extra": 1} if number == 2 else {})

    write = functools.partial(write_rlds, shard_bytes=5000, on_error="skip", workers=0)
    flags = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
    write(range(12), tmp_path / "beam", load=load, runner="DirectRunner", pipeline_options=flags)
    processes = calls(tmp_path / "log")[1]
    assert len(processes) == 2 and os.getpid() not in processes
    assert files_in(tmp_path / "beam") == clean_run(write, tmp_path, range(12), load=load)


@needs_beam
def test_beam_resumes_from_finished_episodes(tmp_path):
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    local = functools.partial(dl.write_tfrecords, shard_episodes=2, workers=0)
    write = functools.partial(
        local, runner=FnApiRunner(), pipeline_options={"direct_num_workers": 1}
    )
    for name in ("same", "changed"):
        stop_at(3, write, tmp_path / name)
    write(range(7), tmp_path / "same", load=functools.partial(logged, tmp_path / "log"))
    assert calls(tmp_path / "log")[0] == [0, 3]
    assert files_in(tmp_path / "same") == clean_run(local, tmp_path, range(7))
    write(range(7), tmp_path / "changed", load=lambda number: recording(number + 1))
    assert ids(tmp_path / "changed") == list(range(1, 8))


@needs_beam
def test_a_dead_beam_worker_is_an_error(tmp_path):
    with pytest.raises(ChildProcessError, match="A Beam worker crashed"):
        dl.write_tfrecords([1], tmp_path, load=os._exit, workers=1, runner="DirectRunner")


def test_beam_is_named_when_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    with pytest.raises(ImportError, match=r"dlimp\[beam\]"):
        dl.write_tfrecords([1], tmp_path, load=recording, runner="DirectRunner")
