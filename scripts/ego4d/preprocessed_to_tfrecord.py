"""Folders of Ego4D frames to TFRecords, as `dlimp convert ego4d` does. See docs/converting.md."""

from absl import flags

from dlimp._cli import main, script_flags

if __name__ == "__main__":
    script_flags.run(
        main,
        "ego4d",
        flags.DEFINE_float("train_proportion", 0.9, "The rest goes to val/."),
    )
