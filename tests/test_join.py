"""`FrameTable.join`, and the subtasks that it and `balance` can use."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from recordings import TASKS, write_lerobot
from test_weights import drawn, table_of

import dlimp as dl

LENGTHS = [3, 2, 4]
EPISODES, FRAMES = np.repeat([5, 6, 8], LENGTHS), np.concatenate([range(n) for n in LENGTHS])


@pytest.fixture(scope="module")
def table():
    texts = np.array([TASKS[n % 2].encode() for n in EPISODES], object)
    numbers = {"index": np.arange(9) + 20, "episode_index": EPISODES, "frame_index": FRAMES}
    return table_of(LENGTHS, language_instruction=texts, **numbers)


@hypothesis.given(
    st.sampled_from([("index",), ("episode_index", "frame_index"), ("episode_index",)]),
    st.permutations(range(9)),
)
def test_rows_are_matched_in_any_order(table, keys, order):
    own = np.transpose([table[:][key] for key in keys])
    rows = np.array(list(dict.fromkeys([*map(tuple, own[order]), (99,) * len(keys)])))
    joined = table.join(dict(zip(keys, rows.T, strict=True)) | {"a": {"b": rows * 0.5}})
    np.testing.assert_equal(joined[:]["a"]["b"], own * 0.5)


def test_files_and_arrays_in_order(table, tmp_path):
    pq.write_table(
        pa.table({"index": range(40), "w": [[n, 0.5] for n in range(40)]}), tmp_path / "w"
    )
    (csv := tmp_path / "s.csv").write_text(
        "\ufeffScores\n\nEpisode Index;Score;Good;Scene\n8;0,5;TRUE;a\n\n5;1,25;false;b "
        "b\n6;2;true;\n"
    )
    frames = table.join(tmp_path / "w").join(csv).join({"x": range(9)}).join({"y": list("abc")})[:]
    assert frames["w"][:, 0].tolist() == [*range(20, 29)] and frames["x"].tolist() == [*range(9)]
    expected = [(1.25, False, b"b b", b"a"), (2, True, b"", b"b"), (0.5, True, b"a", b"c")]
    found = zip(*(frames[key][[0, 3, 8]] for key in ("score", "good", "scene", "y")), strict=True)
    assert list(found) == expected


def test_a_wide_value_is_stored_once(table, tmp_path):
    torch = pytest.importorskip("torch")
    embeddings = torch.randn(2, 48, 256, requires_grad=True).bfloat16()
    joined = table.join({"language_instruction": TASKS, "e": embeddings}, "language_instruction")
    moved = joined.map(lambda e: {"goal": e.pop("e"), **e})
    saved = dl.align_datasets([moved, table])[0].save(tmp_path)
    assert (tmp_path / "frames.table").stat().st_size < 2 * 48 * 256 * 4 + 70_000
    batch = next(iter(dl.Loader(saved, 9, shuffle=False, window={"goal": [0, 1]})))
    np.testing.assert_equal(batch["goal"][:, 1], embeddings.float().detach().numpy()[EPISODES % 2])


def test_episodes_count_by_position_only_if_that_is_safe():
    plain = table_of(LENGTHS)
    assert plain.join({"episode_index": [2, 0, 1], "x": [7, 8, 9]})[3]["x"] == 9
    with pytest.raises(ValueError, match="may count other episodes"):
        plain.join({"episode_index": range(4), "x": range(4)})
    with pytest.raises(ValueError, match="join before a map drops it"):
        plain.join({"index": range(9), "x": range(9)})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"episode_index": [5, 8], "x": [1, 2]}, "a row for episode_index 6, which step 0"),
        ({"episode_index": [5, 6, 8, 6], "x": range(4)}, "episode_index 6, which comes more"),
        ({"episode_index": [5, 6, 8], "x": [1, 2]}, "'x' has 2 rows"),
        ({"episode_index": ["5", "6", "8"], "x": [1, 2, 3]}, "object, but int64"),
        ({"episode_index": [5, 6, 8]}, "a column to add"),
        ({"row": range(9)}, "has the key 'row' already"),
        ({"language_instruction": TASKS, "x": [1, 2]}, "on='language_instruction'"),
        ("episode_index,x\n5,1\n6,l.5\n8,2", "line 3: 'x' must be a plain number"),
        ("episode_index,x\n5,1\n6,\n8,2", "line 3: 'x' must be a plain number"),
        ("episode_index;x\n5;1,000\n6;2\n8;2", "line 2: 'x' must be a plain number"),
        ("episode_index,x\n5,50%\n6,5%\n8,2%", "line 2"),
        ("episode_index,x\n5,NA\n6,NA\n8,2", "line 2: 'x' must be a plain number"),
        ("episode_index,x\n5,true\n6,\n8,false", "line 3: 'x' must be true or false"),
        ("episode_index,x,x\n5,1,2", "two columns named 'x'"),
        ("episode,x\n5,1", "needs a header with the columns index or"),
    ],
)
def test_mistakes(table, columns, message, tmp_path):
    if isinstance(columns, str):
        (tmp_path / "x.csv").write_text(columns)
    with pytest.raises(ValueError, match=message):
        table.join(tmp_path / "x.csv" if isinstance(columns, str) else columns)


def test_the_active_subtask_can_be_balanced_and_joined(tmp_path):
    folder = write_lerobot(tmp_path / "data", "v2.1", [8])
    rows = pq.read_table(path := folder / "rows/0/00.parquet")
    times = rows["timestamp"].to_pylist()
    said = [("subtask", "place", times[6]), ("plan", "all", 0), ("subtask", "reach", times[1])]
    cell = [dict(zip(("style", "content", "timestamp"), one, strict=True)) for one in said]
    pq.write_table(rows.append_column("language_persistent", pa.array([cell] * 8)), path)
    table = dl.FrameTable.from_path(folder, keys="subtask")
    assert table[:]["subtask"].tolist() == [b"", *[b"reach"] * 5, *[b"place"] * 2]
    table = table.join({"subtask": ["reach", "place", ""], "id": [1, 2, 0]}, "subtask")
    assert np.bincount(drawn(table, 30, "id", balance="subtask")).tolist() == pytest.approx(
        [10] * 3, abs=1
    )


def test_numbers_that_could_name_other_frames_are_refused(table, tmp_path):
    order = np.arange(9)[::-1]
    numbers = {"episode_index": EPISODES[order], "frame_index": FRAMES[order], "x": order}
    with pytest.raises(ValueError, match="Say with on= which"):
        table.join(sorted_file := {"index": np.arange(9) + 20, **numbers})
    assert table.join(sorted_file, ["episode_index", "frame_index"])[:]["x"].tolist() == [*range(9)]
    with pytest.raises(ValueError, match="has the frame_index 3"):
        table.join({"frame_index": FRAMES[order], "x": order})
    unnumbered = table.map(lambda e: {k: v for k, v in e.items() if k != "frame_index"})
    assert unnumbered.join(numbers)[:]["x"].tolist() == [*range(9)]
    for number in range(4):
        np.savez(tmp_path / f"{number}.npz", action=np.ones((2, 2)))
    for part in ({"split": "train[2:]"}, {"episodes": [3, 1]}):
        with pytest.raises(ValueError, match="Join a whole split"):
            own = dl.FrameTable.from_path(tmp_path, **part).map(dict)
            own.join({"episode_index": [0, 1], "x": [5, 6]})


def test_values_keep_their_meaning(table, tmp_path):
    (csv := tmp_path / "x.csv").write_text(
        f"episode_index,a,b\n5,01,{2**63}\n6,1,{2**63 + 1}\n8,1,0"
    )
    frames = table.join(csv).join({"c": np.arange(9, dtype=">i4")})[:]
    assert [len({*frames[key]}) for key in "ab"] == [2, 3] and frames["c"].tolist() == [*range(9)]
