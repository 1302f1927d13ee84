"""Numbers that stand for texts, such as GR00T's annotations, keep their texts in a conversion."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from dlimp._base.episodes import Column
from dlimp._base.keys import INSTRUCTION, TASKS
from dlimp._base.schema import Schema
from dlimp._write.picks import Input, Pick


@dataclass(frozen=True)
class Texts:
    """One table of each kind for the output. The first input's numbers stay, but for holes."""

    inputs: Mapping[Input, Schema] = field(default_factory=dict)
    # For each table, the number of each text.
    numbers: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    @staticmethod
    def of(held: Schema, inputs: Mapping[Input, Schema], picks: Iterable[Pick]) -> "Texts":
        tables: dict[str, list[str]] = {}
        for about in (held, *inputs.values()):
            for kind, table in about.texts.items():
                tables.setdefault(kind, []).extend(table.values())
        if TASKS in tables:
            tables[TASKS] += filter(None, (pick.instruction for pick in picks))
        numbers = {k: {t: n for n, t in enumerate(dict.fromkeys(all))} for k, all in tables.items()}
        own = {one: Schema(pointers=a.pointers, texts=a.texts) for one, a in inputs.items()}
        return Texts(own, numbers)

    def added_to(self, about: Schema) -> Schema:
        pointers = {k: kind for own in self.inputs.values() for k, kind in own.pointers.items()}
        texts = {k: {str(n): text for text, n in own.items()} for k, own in self.numbers.items()}
        return replace(about, pointers={**about.pointers, **pointers}, texts=texts)

    def renumbered(self, columns: list[Column], pick: Pick) -> list[Column]:
        """What repeats the episode's instruction follows `--instruction`."""
        about = self.inputs.get(pick.input, Schema())
        told = [c for c in columns if c.path == (INSTRUCTION,) and pick.instruction]
        replaced = {
            t.decode(errors="replace") for c in told for t in c.rows.flat if isinstance(t, bytes)
        }

        def of_column(column: Column) -> Column:
            kind = about.pointers.get(column.key)
            if kind is None or column.rows.dtype.kind not in "iu":
                return column

            def of_number(number: int) -> int:
                text = about.texts[kind].get(str(number))
                if text is None and 0 <= number < len(self.numbers[kind]):
                    raise ValueError(
                        f"Its {column.key!r} has the number {number}, which is not among the "
                        f"{kind}s of its dataset. Add that {kind}, or leave it out with keys=."
                    )
                text = pick.instruction if kind == TASKS and text in replaced else text
                return number if text is None else self.numbers[kind][text]

            old, places = np.unique(column.rows, return_inverse=True)
            new = np.array([*map(of_number, old.tolist())])
            if (new.astype(old.dtype) != new).any():
                raise ValueError(f"Key {column.key!r} is {old.dtype}, too narrow for {new.max()}.")
            return replace(column, rows=new.astype(old.dtype)[places].reshape(column.rows.shape))

        return list(map(of_column, columns))
