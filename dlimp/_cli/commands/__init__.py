"""One module per command, named after it. Its docstring is the command's summary.

Each has `add_arguments(parser)` and `run(arguments)`, which returns the exit status. Anything slow
to import is imported inside `run`, so that `--help` answers at once.
"""
