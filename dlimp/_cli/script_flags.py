"""The absl flags that the commands under scripts/ share, as arguments of `dlimp convert`."""

import sys
from collections.abc import Callable

from absl import app, flags, logging


def run(main: Callable[[list[str]], int], kind: str, *own_flags: flags.FlagHolder) -> None:
    """Parses the command line, and exits with the status of `main`."""
    source = flags.DEFINE_string("input_path", None, "The recordings.", required=True)
    output = flags.DEFINE_string("output_path", None, "Where train/ and val/ go.", required=True)
    workers = flags.DEFINE_integer("num_workers", None, "Processes. Default: one per core.")
    same_names = [
        *own_flags,
        flags.DEFINE_bool("overwrite", False, "Replace a dataset once the new one is complete."),
        flags.DEFINE_integer("shard_size", 200, "Trajectories per file."),
        flags.DEFINE_bool("skip_missing", False, "Go on without a declared file."),
        flags.DEFINE_enum("on_error", None, ["raise", "skip"], "What follows a bad trajectory."),
        flags.DEFINE_string("runner", None, "Run on this Apache Beam runner."),
        flags.DEFINE_multi_string("pipeline_option", None, "NAME=VALUE, for Beam."),
    ]
    # Or --help would list only the flags that the script defines itself.
    for flag in (source, output, workers, *same_names):
        flags.FLAGS.register_key_flag_for_module(sys.argv[0], flags.FLAGS[flag.name])

    def convert(argv: list[str]) -> int:
        if argv[1:]:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}. Write flags as --name=value.")
        values = {flag.name.replace("_", "-"): flag.value for flag in same_names}
        options = [
            f"--{name}" if item is True else f"--{name}={item}"
            for name, value in {**values, "workers": workers.value}.items()
            for item in (value if isinstance(value, list) else [value])
            if item is not None and item is not False
        ]
        return main(["convert", *options, "--", kind, str(source.value), str(output.value)])

    flags.FLAGS.set_default("verbosity", logging.WARNING)
    app.run(convert)
