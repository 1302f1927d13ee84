"""Kinetics to TFRecords, as `dlimp convert kinetics` does. See docs/converting.md."""

from absl import flags

from dlimp._cli import main, script_flags

if __name__ == "__main__":
    script_flags.run(
        main,
        "kinetics",
        flags.DEFINE_bool("aspect_ratio", False, "Crop the centre to 4:3 before resizing."),
    )
