"""The page of `dlimp preview`, used as a person would: by mouse, keyboard and touch."""

import base64
import io
import json
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from browsers import STARTERS, Tab, contrast
from factories import encode, flip_byte, record_starts, write_records
from PIL import Image
from recordings import Bag, converted, write
from selenium.webdriver import Keys

from dlimp._cli import main

JOINTS = [f"joint_{number}" for number in range(44)]
CAMERAS = ["observation.images.top", "observation.images.wrist"]
MARKUP = '</script><img src=x onerror="document.title=1"> #3\n4, $data'
TASKS = ["lift the cup", "Öffne die Tür", "wipe " * 500 + "until dry", MARKUP]
# More than one page of the list. The first three are played.
LENGTHS = [41, 30, 50, *(2 + number % 5 for number in range(3, 105))]
DESKTOP, PHONE, PHONE_ON_ITS_SIDE = (1200, 800), (375, 700), (700, 360)

only_chromium = pytest.mark.parametrize("driver", ["chromium"], indirect=True)


def state_of(length):
    """Joint 7 rises by a thousandth of what the others do."""
    return np.linspace(0, 1, length)[:, None] * np.where(np.arange(44) == 7, 0.01, 10)


def tasks_of(number):
    """Episode 1 changes its task half-way."""
    first = {2: 2, 4: 3, 103: 1}.get(number, 0)
    return [1 if number == 1 and step >= 15 else first for step in range(LENGTHS[number])]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("lerobot")
    greys = [{"bytes": encode(np.full((24, 32, 3), 5 * step, np.uint8))} for step in range(50)]
    for number, length in enumerate(LENGTHS):
        steps = np.arange(length)
        columns = dict.fromkeys(CAMERAS, greys[:length]) | {
            "observation.state": state_of(length).tolist(),
            "action": [[step / 8, 1.0] for step in steps],
            "clock": 1700000000 + steps * 0.02,
            "clock_ns": 1700000000_000000001 + steps,
            "flange_frame": ["tool0"] * length,
            "episode_index": [number] * length,
            "task_index": tasks_of(number),
        }
        write(root / f"data/{number}.parquet", pa.table(columns))
    features = {name: {"dtype": "image", "shape": [24, 32, 3]} for name in CAMERAS} | {
        "observation.state": {"dtype": "float64", "shape": [44], "names": JOINTS},
        "action": {"dtype": "float64", "shape": [2], "names": {"motors": ["wrist", "gripper"]}},
    }
    info = {"codebase_version": "v2.1", "fps": 20, "chunks_size": 1000, "features": features}
    write(root / "meta/info.json", info | {"data_path": "data/{episode_index}.parquet"})
    for name, lines in {
        "episodes": [{"episode_index": n, "length": length} for n, length in enumerate(LENGTHS)],
        "tasks": [{"task_index": n, "task": task} for n, task in enumerate(TASKS)],
    }.items():
        write(root / f"meta/{name}.jsonl", "\n".join(map(json.dumps, lines)))
    return root


def preview(dataset, path, *flags):
    assert main(["preview", str(dataset), "-o", str(path), *flags]) == 0
    return path


@pytest.fixture(scope="module")
def page(dataset, tmp_path_factory):
    return preview(dataset, tmp_path_factory.mktemp("page") / "page.html", "--episodes", "3")


@pytest.fixture(scope="module")
def uneven_page(tmp_path_factory):
    """Episode 0 fails its checksum, 1 is sound, 2 differs in every way, and 3 has a bad image."""
    wide, tall = (encode(np.zeros((*shape, 3), np.uint8)) for shape in [(16, 64), (64, 16)])
    sound = {"a": [wide] * 3, "b": [wide] * 3, "lang": "go", "state": np.eye(3)}
    state = np.diag([np.nan, -1e9, 1e-9])
    other = {"a": [tall] * 3, "b": "", "lang": "go on " * 50, "state": state}
    records = [sound, sound, other, sound | {"a": [wide, wide[:40], wide]}, sound]
    folder = tmp_path_factory.mktemp("uneven")
    path = write_records(folder / "0.tfrecord", records)
    flip_byte(path, record_starts(path)[0] + 40)
    return preview(path, folder / "page.html", "--episodes", "4")


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=STARTERS)
def driver(request, downloads):
    with STARTERS[request.param](downloads) as driver:
        yield driver


@pytest.fixture
def tab(driver, page, downloads):
    tab = Tab(driver, downloads)
    tab.set_screen(*DESKTOP)
    tab.open(page)
    yield tab
    tab.close()


def listed(tab):
    return [int(text.split()[1]) for text in tab.texts("#episodes b")]


def row(number):
    return f'[role=row]:has([aria-label="Mark episode {number}"])'


def place(tab):
    """The episode and the step, which the picture must show too."""
    step = int(tab.find("#step").get_property("value"))
    picture = base64.b64decode(tab.find("#cameras img").get_property("src").partition(",")[2])
    assert abs(Image.open(io.BytesIO(picture)).getpixel((0, 0))[0] - 5 * step) <= 1
    return int(tab.text("#heading").split()[1]), step


def readings(tab, section):
    return dict(zip(tab.texts(f"{section} .name"), tab.texts(f"{section} .reading"), strict=True))


def test_dimensions_have_their_names_and_numbers_their_digits(tab):
    tab.press(Keys.RIGHT)
    assert readings(tab, "#actions .plots") == {"action: wrist": "0.125", "action: gripper": "1"}
    assert list(readings(tab, "#state .legend")) == JOINTS
    assert readings(tab, "#state .legend")["joint_7"] == "0.00025"
    assert tab.texts("#histograms figcaption") == ["action: wrist", "action: gripper"]
    assert readings(tab, "#others") == {"clock": "1700000000.02", "clock_ns": "1700000000000000002"}
    assert tab.texts("#instructions p") == ["lift the cup language_instruction"]
    assert "tool0" in tab.texts("#notes dd")


def test_one_joint_is_followed_on_its_own_scale_from_episode_to_episode(tab):
    def heights():
        return tab.run("return all('#state path').map((path) => path.getBBox().height)")

    assert len(heights()) == 44 and heights()[7] < 1
    tab.click("#state .legend label:nth-child(8)")
    tab.click("#next")
    assert heights() == [88] and tab.text("#state .scale") == "0 to 0.01"
    assert tab.text("#state .plots .name") == "observation/state: joint_7"
    tab.click("#state [value=apart]")
    assert heights() == [88] * 44


@pytest.mark.parametrize("screen", [DESKTOP, PHONE, PHONE_ON_ITS_SIDE], ids=str)
def test_the_cameras_stay_in_view_with_every_plot(tab, screen):
    tab.set_screen(*screen, touch=screen != DESKTOP)
    assert tab.run("return document.documentElement.scrollWidth") <= tab.run("return innerWidth")
    assert tab.run("return all('.chart')[0].closest('.keys').id") == "state"
    hidden = tab.run("""
        const shows = (node) => {
          const { left, right, top, bottom } = node.getBoundingClientRect();
          const corners = [[left + 4, top + 4], [right - 4, bottom - 4]];
          const isOnTop = corners.every((at) => node.contains(document.elementFromPoint(...at)));
          return isOnTop && bottom - top > 40;
        };
        return all('#values svg').map((plot) => {
          plot.scrollIntoView();
          return [plot, ...all('#cameras img')].filter((node) => !shows(node)).length;
        })""")
    assert hidden == [0] * 9


def test_all_episodes_are_listed_in_full_and_can_be_searched_and_sorted(tab):
    assert listed(tab) == list(range(100))
    assert [tab.texts(f"{row(n)} p") for n in (1, 2, 4)] == [TASKS[:2], [TASKS[2]], [MARKUP]]
    assert tab.text(f"{row(2)} .quiet") == "50 steps"
    tab.click("#later")
    assert listed(tab) == list(range(100, 105))
    tab.click(row(103))
    assert "--episodes 103-103" in tab.text("#remark") and not tab.find("#play").is_displayed()

    by_words = {"tur OFFNE": [1, 103], "until dry": [2], "m m q": []}
    by_number = {"17": [17], "Episode 12": [12], "#3": [3, 4], "episode 3": [3], "ep 1 cup": [1]}
    for words, found in (by_words | by_number).items():
        tab.type("#search", words)
        assert listed(tab) == found
    assert tab.text("#save") == "Save 0 marked"
    tab.type("#search", "")
    tab.choose("#sort", "shortest")
    assert listed(tab) == np.argsort(LENGTHS, kind="stable")[:100].tolist()
    tab.choose("#sort", "instruction")
    tab.click("#later")
    assert listed(tab)[-2:] == [103, 2]
    tab.choose("#sort", "longest")
    tab.choose("#filter", "playable")
    assert listed(tab) == [2, 0, 1]
    tab.click(row(2))
    tab.click("#next")
    assert place(tab) == (0, 0)


def test_saved_marks_are_the_episodes_that_convert_leaves_out(tab, dataset, tmp_path):
    tab.click(f"{row(4)} input")
    tab.click("#mark")
    tab.click("#mark-all")
    tab.driver.switch_to.alert.dismiss()
    tab.type("#search", "tür")
    tab.click("#mark-all")
    marks = tab.download("#save")
    lines = marks.read_text("utf-8").splitlines()
    comments = [line.partition("  # ")[2].rpartition(" @1.")[0] for line in lines]
    assert comments[:2] == ["lift the cup", "lift the cup | Öffne die Tür"]
    flags = ["--format", "tfrecord", "--episodes", "0-5,102-104", "--exclude", marks]
    kept = converted("lerobot", dataset, tmp_path / "out", *flags)
    assert [episode["episode_index"][0] for episode in kept] == [2, 3, 5, 102, 104]


@only_chromium
def test_marks_in_a_slice_name_the_split_and_its_own_numbers(tab, tmp_path):
    for split, first in {"train": 0, "val": 10}.items():
        records = [{"id": np.full(2, first + number)} for number in range(3)]
        write_records(tmp_path / f"in/{split}/0.tfrecord", records)
    tab.open(preview(tmp_path / "in", tmp_path / "page.html", "--split", "train[1:2]+val"))
    tab.click(f"{row(0)} input")
    tab.click(f"{row(3)} input")
    marks = tab.download("#save")
    assert [line.split()[0] for line in marks.read_text().splitlines()] == ["train:1", "val:2"]
    flags = ["--format", "tfrecord", "--exclude", marks]
    kept = converted("auto", tmp_path / "in", tmp_path / "out", *flags)
    assert [episode["id"][0] for episode in kept] == [0, 2]


def test_it_plays_at_the_recorded_rate(tab):
    tab.stop_clock()
    assert tab.text("#speed :checked") == "1\N{MULTIPLICATION SIGN} (20 fps)"
    tab.click(row(1))
    tab.click("#play")
    tab.run("tick(0); tick(1000)")
    assert place(tab) == (1, 20) and tab.text("#position") == "step 20 / 29, 1.00 s"
    assert tab.text("#instructions").startswith(TASKS[1])
    tab.choose("#speed", "0.25")
    tab.run("tick(2000)")
    assert place(tab) == (1, 25)


def test_the_list_is_one_tab_stop_and_keys_act_on_the_focused_episode(tab):
    tab.stop_clock()
    tab.click("#search")
    tab.press(Keys.TAB * 4, Keys.DOWN, Keys.SPACE)
    tab.run("tick(0); tick(500)")
    assert place(tab) == (1, 10)
    tab.press(Keys.TAB)
    assert tab.run("return document.activeElement.id") == "later"

    # The episode that plays is now out of the list.
    tab.type("#search", "dry")
    tab.press(Keys.TAB * 4, Keys.SPACE)
    tab.run("tick(0); tick(250)")
    assert place(tab) == (2, 5)
    tab.press(Keys.SPACE, Keys.LEFT, "m")
    assert place(tab) == (2, 4) and tab.text("#play") == "Play"
    assert tab.find(f"{row(2)} input").is_selected()


def test_a_reload_keeps_the_place(tab, dataset, tmp_path):
    tab.type("#search", "cup")
    tab.click(row(1))
    tab.click("#mark")
    tab.click("#state [value=apart]")
    tab.click("#state .chart", share=0.31)
    tab.run("scrollTo(0, 400)")
    tab.driver.refresh()
    assert place(tab) == (1, 9) and tab.run("return scrollY") == 400
    assert listed(tab)[:3] == [0, 1, 3] and len(tab.texts("#state .chart")) == 44
    assert tab.find("#mark").is_selected()

    tab.type("#search", "")
    tab.click("#later")
    tab.driver.refresh()
    assert listed(tab)[0] == 100 and place(tab) == (1, 9)
    tab.click("#earlier")
    tab.click(f"{row(50)} input")
    before = tab.boxes(row(50))
    tab.driver.refresh()
    assert tab.boxes(row(50)) == before

    # Here other episodes have these numbers.
    tab.open(preview(dataset, tmp_path / "page.html", "--split", "train[1:3]"))
    assert tab.text("#save") == "Save 0 marked"


@only_chromium
def test_a_finger_chooses_marks_seeks_and_scrolls(tab):
    tab.set_screen(*PHONE, touch=True)
    tab.touch(f"{row(0)} label")
    tab.touch(row(1))
    assert place(tab) == (1, 0) and tab.text("#save") == "Save 1 marked"
    tab.run("all('#state .chart')[0].scrollIntoView({ block: 'end' })")
    tab.touch("#state .chart", share=0.69)
    assert place(tab) == (1, 20)
    tab.touch("#state .chart", by=(-300, 0), share=0.84)
    assert place(tab) == (1, 0)
    before = tab.run("return scrollY")
    tab.touch("#state .chart", by=(0, -100))
    assert place(tab) == (1, 0) and tab.run("return scrollY") > before + 50


def still_controls(tab):
    """Returns a check that no control has moved since now. One may come or go."""
    controls = "button, select, summary, #search, #step, #mark, #mark-all, #values label"
    tab.settle()
    before = tab.boxes(controls)

    def check():
        tab.settle()
        now = tab.boxes(controls)
        assert now == {name: before.get(name, box) for name, box in now.items()}

    return check


@only_chromium
@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=str)
def test_no_control_moves_with_the_list_the_marks_or_the_chosen_joint(tab, screen):
    tab.set_screen(*screen, touch=screen != DESKTOP)
    check = still_controls(tab)
    rows = tab.boxes("#episodes")
    for control in "#later", "#mark-all", "#save", "#state .legend input":
        tab.run("all(arguments[0])[0].click()", control)
        check()
    tab.type("#search", "dry")
    check()
    assert tab.boxes("#episodes") == rows


@only_chromium
@pytest.mark.parametrize("screen", [DESKTOP, PHONE, PHONE_ON_ITS_SIDE], ids=str)
def test_no_control_moves_with_the_episode(tab, uneven_page, screen):
    tab.set_screen(*screen, touch=screen != DESKTOP)
    # Episode 3 is listed only, and so is far shorter than what has been scrolled past.
    tab.run("all('#next')[0].click(); all('#next')[0].click()")
    tab.run("scrollTo(0, all('main')[0].offsetTop + 70); all('#state .legend')[0].scrollTop = 30")
    check = still_controls(tab)
    tab.click("#next", share=0.5)
    check()
    tab.click("#previous", share=0.5)
    assert tab.run("return all('#state .legend')[0].scrollTop") == 30

    tab.open(uneven_page)
    tab.run("all('main')[0].scrollIntoView()")
    check = still_controls(tab)
    for _ in range(3):
        tab.run("all('#next')[0].click()")
        check()
    assert tab.text("#heading") == "Episode 4"


@only_chromium
def test_a_click_leaves_the_keys_to_the_player_and_the_list(tab):
    def state():
        values = "all('select, details').map((node) => node.value ?? node.open)"
        return tab.texts("#heading, #save, #page"), tab.run(f"return {values}")

    tab.stop_clock()
    buttons = ["#mark", "#next", "#previous", "#play", "#later", "#earlier", "#step", "summary"]
    for control in [*buttons, f"{row(2)} input", "#sort", "#filter", "#speed"]:
        tab.click(control)
        if tab.find(control).tag_name == "select":
            tab.press(Keys.ENTER)
        before, label = state(), tab.text("#play")
        tab.press(Keys.SPACE)
        assert state() == before and tab.text("#play") != label, control

    tab.click("#filter")
    tab.press(Keys.DOWN, Keys.ENTER, "m")
    assert listed(tab) == [0, 1, 2] and not tab.find("#mark").is_selected()
    tab.click("#speed")
    tab.press(Keys.ESCAPE, Keys.DOWN, Keys.RIGHT)
    assert place(tab) == (1, 1) and tab.find("#speed").get_property("value") == "1"
    # The box of another row has the focus now.
    tab.click(f"{row(2)} input")
    tab.press(Keys.UP)
    assert place(tab) == (0, 0)
    held = {"type": "keyDown", "key": "m", "autoRepeat": True}
    tab.driver.execute_cdp_cmd("Input.dispatchKeyEvent", held)
    assert tab.text("#save") == "Save 0 marked"


def test_a_control_that_is_reached_by_tab_has_its_keys(tab):
    tab.click("#next")
    tab.press(Keys.TAB, Keys.SPACE)
    assert tab.find("#mark").is_selected() and tab.text("#play") == "Play"
    tab.press(Keys.TAB * 3, Keys.DOWN)
    assert tab.find("#speed").get_property("value") == "4" and place(tab) == (1, 0)


@only_chromium
def test_a_joint_is_chosen_with_its_plot_in_view(tab):
    tab.set_screen(*PHONE, touch=True)
    tab.click("#state [value=together]")
    for presses, joint in (1, 0), (30, 30):
        tab.press(Keys.DOWN * presses)
        assert tab.texts("#state .plots .name") == [f"observation/state: joint_{joint}"]
        assert tab.is_uncovered("#state .chart") and tab.is_uncovered("#state label:has(:focus)")

    # Only the end of the legend now lies below the stage.
    tab.run("scrollBy(0, all('#state .key')[0].getBoundingClientRect().bottom - 500)")
    tab.run("all('#state .legend')[0].scrollTop = 9999")
    tab.touch("#state .legend label:last-child")
    assert tab.text("#state .plots .name").endswith("joint_43")
    assert tab.is_uncovered("#state .chart")


@only_chromium
def test_unreadable_episodes_are_listed_to_be_marked_and_the_rest_play(tab, uneven_page, tmp_path):
    tab.open(uneven_page)
    assert tab.text("header p").startswith("Plays episodes 1-3 of 5")
    assert tab.text("#heading") == "Episode 1" and tab.find("#cameras img").is_displayed()
    tab.click(row(0))
    assert "checksum" in tab.text(row(0)) and "checksum" in tab.text("#remark")
    tab.click(row(3))
    assert "'a' at step 1 does not decode" in tab.text("#instructions")
    tab.type("#search", "cannot")
    assert listed(tab) == [0, 3]
    tab.click("#mark-all")
    assert tab.text("#save") == "Save 2 marked"

    dataset = uneven_page.with_name("0.tfrecord")
    tab.open(preview(dataset, tmp_path / "page.html", "--episodes", "1"))
    assert tab.text("#heading") == "Episode 0" and tab.find("#mark").is_selected()


@only_chromium
def test_the_command_for_a_listed_episode_works_in_a_shell(tab, tmp_path, monkeypatch):
    folder = "-it's  <b>$HOME `a` größe"
    for number in range(3):
        bag = Bag("ros1")
        for tenth in range(0, 10, 3):
            bag.joints(tenth / 10, elbow=number)
        bag.write(tmp_path / folder / f"take_{number}")
    monkeypatch.chdir(tmp_path)
    reading = ["--format", "rosbag", "--topic", "my state=/joints", "--rate", "5", "--max-age", "1"]
    flags = [*reading, "--split", "train[1:]", "--episodes", "1", "--fps", "7"]
    page = tmp_path / preview(f"./{folder}", "my page.html", *flags)
    tab.open(page)
    tab.click("#next")
    tab.click("#remark code")
    command = tab.run("return getSelection().toString()")

    # The shell reads the line, and this process runs it, since a new one takes seconds to start.
    script = f"dlimp() {{ printf '%s\\0' \"$@\"; }}\n{command}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout
    monkeypatch.chdir(tmp_path / folder)
    assert main(words.decode().split("\0")[:-1]) == 0
    tab.driver.refresh()
    assert tab.text("header p").startswith("Plays episode 1 of 2 in train[1:] at 7 fps")
    assert readings(tab, "#state") == {"my state: elbow": "2"}
    assert tab.text("#position").startswith("step 0 / 4")


@only_chromium
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_and_lines_have_the_contrast_that_wcag_asks(tab, scheme):
    tab.set_screen(*DESKTOP, scheme=scheme)
    tab.click("#mark")
    pairs = tab.colours()
    assert len(pairs) > 44 and (pairs[0][1][0] > 200) == (scheme == "light")
    assert min(contrast(*pair) for pair in pairs) >= 4.5
