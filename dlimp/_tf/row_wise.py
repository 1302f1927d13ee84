"""Notes the calls, in a function that is being traced, which take a batch as well as a frame.

`_table/batching.py` repeats them on batches. This module loads without TensorFlow.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from dlimp._base import trees
from dlimp._base.autograph import never_converted
from dlimp._base.trees import Tree

Function = TypeVar("Function", bound=Callable[..., Any])
_CALLS, _REFUSED = "_dlimp_row_wise_calls", "_dlimp_prefers_frames"
# Only these tell a transform which axes are those of a batch.
_TELLING = ("_frame_index", "_seed")


class Call(NamedTuple):
    # The numbers of the ops that it added to the graph.
    ops: range
    given: Tree
    result: Tree
    repeat: Callable[[Tree], Tree]
    # Its other arguments, which must not depend on the frame.
    settings: Any


def row_wise(place: int = 0) -> Callable[[Function], Function]:
    """For a function that gives each row of a batch just what it gives that frame alone.

    Its argument at `place` is the frame.
    """

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            first = _op_count(args, place)
            result = function(*args, **kwargs)
            _note(first, function, args, kwargs, place, result)
            return result

        return noted

    return decorate


@never_converted
def prefer_frames(value: Any) -> None:
    """Says that the function which holds this tensor would be slower on batches."""
    if hasattr(value, "op"):
        setattr(value.graph, _REFUSED, True)


def calls_in(graph: Any) -> list[Call] | None:
    """None if the function should stay with frames."""
    return None if hasattr(graph, _REFUSED) else getattr(graph, _CALLS, [])


def _graph_of(args: tuple[Any, ...], place: int) -> Any:
    x = args[place] if len(args) > place else None
    if not (isinstance(x, Mapping) and all(hasattr(x.get(k), "op") for k in _TELLING)):
        return None
    return x["_seed"].graph if x["_frame_index"].shape.rank == 0 else None


@never_converted
def _op_count(args: tuple[Any, ...], place: int) -> int | None:
    return len(graph.get_operations()) if (graph := _graph_of(args, place)) else None


@never_converted
def _note(first: Any, function: Any, args: Any, kwargs: Any, place: int, result: Any) -> None:
    if first is None:
        return
    before, after = args[:place], args[place + 1 :]
    call = Call(
        range(first, _op_count(args, place) or 0),
        trees.copy(args[place]),
        trees.copy(result),
        lambda batch: function(*before, batch, *after, **kwargs),
        [after, kwargs],
    )
    graph = _graph_of(args, place)
    setattr(graph, _CALLS, [*getattr(graph, _CALLS, []), call])
