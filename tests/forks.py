"""Python processes that are forked from one that has imported TensorFlow, which takes seconds.

That one never starts TensorFlow's or JAX's runtime, and never imports dlimp. A test of what is
imported, or of what an import prints, needs `subprocess` instead.
"""

import atexit
import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import types
from multiprocessing import connection, reduction

from forms import IS_LONG

_IMPORTED = ["tensorflow", "tensorflow_datasets.core", "jax", "optax"]


def start(*arguments, env=None, cwd=None, stdout=None, stderr=None):
    """As `Popen([sys.executable, *arguments], text=True)`, for a script, `-c` or `-m`."""
    arguments = list(map(str, arguments))
    # The libraries of macOS are not safe after a fork.
    if IS_LONG or sys.platform != "linux":
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, env=env, cwd=cwd, stdout=stdout, stderr=stderr, text=True)
    return _Fork(arguments, dict(env or os.environ), os.path.abspath(cwd or "."), stdout, stderr)


def run(*arguments, timeout=600, **options):
    """As `subprocess.run` with `capture_output=True`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        with start(*arguments, stdout=out, stderr=errors, **options) as process:
            try:
                status = process.wait(timeout)
            finally:
                process.kill()
        out.seek(0), errors.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), errors.read())


class _Fork:
    """The part of `Popen` that the tests use. Only `stdout` can be a pipe."""

    def __init__(self, arguments, environment, folder, stdout, stderr):
        self.args, self.stdout, self.returncode = arguments, None, None
        if is_piped := stdout == subprocess.PIPE:
            self.stdout, stdout = map(os.fdopen, os.pipe(), "rw")
        _server().send((arguments, environment, folder))
        for inherited, file in [(1, stdout), (2, stderr)]:
            reduction.send_handle(_server(), file.fileno() if file else inherited, None)
        self.pid = _server().recv()
        if is_piped:
            stdout.close()

    def poll(self):
        if self.returncode is None:
            _server().send(self.pid)
            self.returncode = _server().recv()
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.stdout:
            self.stdout.close()
        self.wait()


@functools.cache
def _server():
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    atexit.register(lambda: (process.kill(), process.wait()))
    return ours


def _serve(channel):
    """Returns only in a fork, with the arguments that it is to run."""
    for name in _IMPORTED:
        importlib.import_module(name)
    # A fork's garbage collector would otherwise write to every page, and so copy it.
    gc.freeze()
    while True:
        request = channel.recv()
        if isinstance(request, int):
            has_ended, status = os.waitpid(request, os.WNOHANG)
            channel.send(os.waitstatus_to_exitcode(status) if has_ended else None)
            continue
        outputs = [reduction.recv_handle(channel) for _ in range(2)]
        pid = os.fork()
        for number, output in enumerate(outputs, 1):
            if not pid:
                os.dup2(output, number)
            os.close(output)
        if not pid:
            channel.close()
            return request
        channel.send(pid)


def _become(arguments, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    # NumPy's global generator would otherwise give each fork the same numbers.
    sys.modules["numpy"].random.seed()
    first, *rest = arguments
    if first == "-c":
        sys.argv, sys.path[0] = [first, *rest[1:]], ""
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv, sys.path[0] = rest, folder
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _become(*_serve(connection.Connection(int(sys.argv[1]))))
