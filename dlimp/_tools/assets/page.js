// Joins the list and the player, gives them the keyboard, and keeps their state over a reload.

const data = JSON.parse(byId("data").textContent);
const SETTINGS = ["search", "sort", "filter", "speed"];
const sections = [...document.querySelectorAll("details")];

// A browser may refuse storage, as in a sandboxed frame. The page then only forgets.
function stored(storage, name) {
  return {
    read() { try { return JSON.parse(window[storage].getItem(name)); } catch { return null; } },
    write(value) { try { window[storage].setItem(name, JSON.stringify(value)); } catch {} },
  };
}

// Marks outlast the tab, and hold for any page of the same episodes. A place is of one page.
const storedMarks = stored("localStorage", `dlimp marks ${data.list.id}`);
const storedPlace = stored("sessionStorage", `dlimp place ${data.list.id} ${data.episodes.map((each) => each.number)}`);
const place = storedPlace.read() ?? { number: data.episodes[0].number, step: 0, settings: {}, choices: [], closed: [], scroll: 0 };

const player = new Player(data.fps, new Map(place.choices));
const list = new EpisodeList(data.list, data.episodes, new Set(storedMarks.read()),
  (row) => player.load(row), () => storedMarks.write([...list.marks]));

document.onkeydown = (event) => {
  const { key, target } = event;
  if (event.altKey || event.ctrlKey || event.metaKey || target.matches("select, #search")) return;
  const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (move) {
    player.setPlaying(false);
    player.seek(player.step + move);
  } else if (key === " " && !target.matches("button, summary, [type=checkbox]")) {
    // A held key would flicker between the two.
    if (!event.repeat) player.setPlaying(list.selectFocused() || !player.isPlaying);
  } else if (key.toLowerCase() === "m") {
    list.selectFocused();
    byId("mark").click();
  } else if (key === "Enter" && target.role === "row") {
    list.selectFocused();
  } else {
    return;
  }
  event.preventDefault();
};

function rememberPlace() {
  const settings = Object.fromEntries(SETTINGS.map((id) => [id, byId(id).value]));
  const closed = sections.map((section) => !section.open);
  storedPlace.write({ number: list.current.number, step: player.step, settings, choices: [...player.choices], closed, scroll: scrollY });
}
// A phone may discard a hidden tab without `pagehide`.
window.onpagehide = document.onvisibilitychange = rememberPlace;
// On a busy machine, what is stored that late may miss the reloaded page.
for (const kind of ["click", "input", "keyup", "scrollend"]) addEventListener(kind, rememberPlace);

// Another tab has changed the marks.
window.onstorage = () => {
  list.marks = new Set(storedMarks.read());
  list.refresh();
};

byId("histograms").append(...data.histograms.map(histogram));
for (const [id, value] of Object.entries(place.settings)) byId(id).value = value;
for (const [position, section] of sections.entries()) section.open = !place.closed[position];
list.find();
list.select(list.rows[place.number]);
player.seek(place.step);
// Pictures move what lies below them as they load.
history.scrollRestoration = "manual";
window.onload = () => {
  list.reveal(list.current);
  scrollTo(0, place.scroll);
};
