"""`dlimp convert video`, and the tables that come with clips."""

import csv
import io

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import (
    convert,
    converted,
    decoded,
    frame_numbers,
    numbered_frame,
    psnr,
    write,
    write_clip,
    write_deep_clip,
    write_numbered_clip,
)

from dlimp._base import annotations
from dlimp._media import clips


def test_a_real_clip(real_data, tmp_path):
    (episode,) = converted("video", real_data / "raw/video", tmp_path)
    with av.open(str(real_data / "raw/video/trajectory.mp4")) as clip:
        frames = [frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)]
    assert min(map(psnr, decoded(episode["observation/image"]), frames)) > 35
    assert len(episode["observation/image"]) == 169


def test_captions_find_their_clips(tmp_path, capsys):
    source = tmp_path / "in"
    for number, name in enumerate(["a/2.MP4", "a/10.mov", "b/2.MP4"]):
        write_numbered_clip(source / name, [number, 9])
    write(source / "._2.mp4", "macOS leaves these")
    table = write(source / "captions.csv", 'file,caption\n10,"ten, größer"\na\\2.MP4,two\n7.mp4,x')
    assert convert("video", source, tmp_path / "out") == 1
    assert "7.mp4. Restore what is missing, or go on with --skip-missing" in capsys.readouterr().err

    episodes = converted("video", source, tmp_path / "out", "--skip-missing", "--resize", "32x48")
    assert [frame_numbers(e["observation/image"]) for e in episodes] == [[0, 9], [1, 9], [2, 9]]
    assert decoded(episodes[0]["observation/image"]).shape == (2, 32, 48, 3)
    assert [e["language_instruction"][1].decode() for e in episodes] == ["two", "ten, größer", ""]

    table.unlink()
    other = write(tmp_path / "other.csv", "file,caption\n2.MP4,which one")
    assert convert("video", source, tmp_path / "again", "--captions", other) == 1
    assert "line 2: '2.MP4' fits several clips" in capsys.readouterr().err


def test_a_phone_clip_is_turned_upright(tmp_path):
    upright = numbered_frame(5, 64, 32)
    path = write_clip(tmp_path / "x.mp4", [np.rot90(upright).copy()], rotation=-90)
    assert psnr(next(clips.all_frames(str(path))), upright) > 30


def test_a_clip_that_is_cut_short_is_an_error(tmp_path):
    contents = write_numbered_clip(tmp_path / "x.webm", range(40), "libvpx-vp9").read_bytes()
    with pytest.raises(ValueError, match=r"half\.webm is .*cut short"):
        list(clips.all_frames(str(write(tmp_path / "half.webm", contents[: len(contents) // 2]))))


@given(
    captions=st.lists(st.text('aé ,;\t"\n', max_size=6).map(str.strip), min_size=1, max_size=3),
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    top=st.sampled_from(["", "\ufeff", "Clips of May\n\n", "sep=;\n"]),
)
def test_a_table_reads_the_same_however_it_was_saved(
    tmp_path_factory, captions, separator, line_end, top
):
    text = io.StringIO()
    rows = [["Caption ", "notes", "FILE"], *([c, "", n] for n, c in enumerate(captions)), ["", ""]]
    csv.writer(text, delimiter=separator, lineterminator=line_end).writerows(rows)
    path = write(tmp_path_factory.mktemp("csv") / "x.csv", (top + text.getvalue()).encode())
    read = annotations.read_csv(path, ("file", "caption"))
    assert [(row.integer("file"), row.text("caption")) for row in read] == list(enumerate(captions))


@pytest.mark.parametrize("text", ["417", " 000417", "417.0", "417,00", "4.17E+02"])
def test_spellings_of_a_number(text):
    assert annotations.Row("here", {"n": text}).integer("n") == 417


@pytest.mark.parametrize(
    "contents, message",
    [
        ("clip,caption\n1,a", "needs a header with the columns file, caption"),
        ("file,caption\n1,cut, then stir", "line 2 has more cells than the header"),
        ('file,caption\n1,"open\n2,shut', "Check the quotation marks"),
        ("file,caption,File\n1,a,2", "two columns named 'file'"),
        ('file,caption\n\n"1,000",a', "line 3: 'file' must be a whole number"),
        ("file,caption\n1.23E+03,a", "must be a whole number"),
        ("file,caption\n1,é".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        annotations.read_csv(write(tmp_path / "x.csv", contents), ("file", "caption"))[0].integer(
            "file"
        )


def test_deep_grey_video_keeps_its_values(tmp_path):
    frames = np.random.default_rng(0).integers(0, 2**16, (3, 10, 18), np.uint16)
    write_deep_clip(tmp_path / "depth.mkv", frames, "gray16le")
    (episode,) = converted("video", tmp_path / "depth.mkv", tmp_path / "out")
    np.testing.assert_array_equal(decoded(episode["observation/image"]), frames, strict=True)
