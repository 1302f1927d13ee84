// Joins the list and the player, and keeps their state over a reload.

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
const start = { number: data.episodes[0]?.number ?? data.first, step: 0, settings: {}, plots: [], closed: [], scroll: 0, list: null };
const place = { ...start, ...storedPlace.read() };

const player = new Player(data, new Map(place.plots));
const list = new EpisodeList(data.list, data.episodes, new Set(storedMarks.read()),
  (row) => player.load(row), () => storedMarks.write([...list.marks]));

listenToKeys(list, player);

function rememberPlace() {
  const settings = Object.fromEntries(SETTINGS.map((id) => [id, byId(id).value]));
  const closed = sections.map((section) => !section.open);
  storedPlace.write({
    number: list.current.number, step: player.step, settings, plots: [...player.kept], closed, scroll: scrollY,
    list: { page: list.page, scroll: byId("episodes").scrollTop },
  });
}
// A phone may discard a hidden tab without `pagehide`.
window.onpagehide = document.onvisibilitychange = rememberPlace;
// On a busy machine, what is stored that late may miss the reloaded page.
for (const kind of ["click", "input", "keyup", "scrollend"]) addEventListener(kind, rememberPlace, { capture: kind === "scrollend" });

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
if (place.list) {
  list.turnTo(place.list.page);
  byId("episodes").scrollTop = place.list.scroll;
} else {
  list.reveal(list.current);
}
history.scrollRestoration = "manual";
scrollTo(0, place.scroll);
