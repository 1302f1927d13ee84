"""The short form of the tests, which `make test` runs, and the long one of `make test-all`."""

import os

import hypothesis

IS_LONG = bool(os.environ.get("DLIMP_TEST_LONG"))


def examples(short, long=40):
    """How many examples Hypothesis draws in each form, for a test in which each one is slow."""
    return hypothesis.settings(max_examples=long if IS_LONG else short)
