"""Something-Something, as `dlimp convert somethingsomething` does it. See docs/converting.md."""

from absl import flags

from dlimp._cli import main, script_flags

if __name__ == "__main__":
    script_flags.run(
        main,
        "somethingsomething",
        flags.DEFINE_string("label_path", None, "JSON whose keys are the templates to keep."),
    )
