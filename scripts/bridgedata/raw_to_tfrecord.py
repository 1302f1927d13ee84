"""Raw BridgeData to TFRecords, as `dlimp convert bridgedata` does. See docs/converting.md."""

from absl import flags

from dlimp._cli import main, script_flags

if __name__ == "__main__":
    script_flags.run(
        main,
        "bridgedata",
        flags.DEFINE_integer("depth", 5, "The level of the dated folders below the input."),
        flags.DEFINE_float("train_proportion", 0.9, "The rest goes to val/."),
        flags.DEFINE_enum("last_action", "zero", ["zero", "repeat", "drop"], "For the last state."),
    )
