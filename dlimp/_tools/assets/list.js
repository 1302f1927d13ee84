// The list of all episodes: searching, sorting, marking, and saving the marks.

// Only one page of rows is ever in the document, so the list stays quick at any length.
const PAGE_ROWS = 100;

// Without case and accents.
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

const saveLabel = (count) => `Save ${count.toLocaleString("en")} marked`;

// A test of a row for each word of a search. "episode 12" is one word, since rows are headed so.
function testsOf(search) {
  const words = folded(search).match(/(?:episode|ep)\s*#?\d+(?!\S)|\S+/g) ?? [];
  return words.filter((word) => word !== "episode").map((word) => {
    const number = Number(word.match(/^(?:episode|ep)?\s*#?(\d+)$/)?.[1]);
    return (row) => row.number === number || row.searched.some((text) => text.includes(word));
  });
}

class EpisodeList {
  // `marks` is a set of episode numbers. `onSelect` gets a row, and `onMark` nothing.
  constructor({ rows, texts }, episodes, marks, onSelect, onMark) {
    Object.assign(this, { marks, onSelect, onMark });
    const embedded = new Map(episodes.map((episode) => [episode.number, episode]));
    const searched = texts.map(folded);
    const collator = new Intl.Collator(undefined, { numeric: true });
    const ranks = new Map(texts.toSorted(collator.compare).map((text, rank) => [text, rank]));
    this.rows = rows.map((row, number) => {
      const episode = embedded.get(number);
      const cause = row.fault ?? episode?.fault;
      const fault = cause && `Cannot be read: ${cause}`;
      return {
        ...row,
        number,
        episode,
        fault,
        texts: row.texts.map((position) => texts[position]),
        searched: [...row.texts.map((position) => searched[position]), folded(fault ?? "")],
        rank: ranks.get(texts[row.texts[0]]) ?? -1,
      };
    });

    // Sizes go by the whole list, so that no search or mark moves a control.
    document.querySelector("nav").style.setProperty("--rows", rows.length);
    byId("save").style.width = `${saveLabel(rows.length).length + 1}ch`;
    byId("pages").hidden = rows.length <= PAGE_ROWS;

    byId("search").oninput = byId("sort").onchange = byId("filter").onchange = () => this.find();
    byId("earlier").onclick = () => this.turnTo(this.page - 1);
    byId("later").onclick = () => this.turnTo(this.page + 1);
    byId("previous").onclick = () => this.moveFrom(this.current, -1);
    byId("next").onclick = () => this.moveFrom(this.current, 1);
    byId("mark-all").onchange = ({ target }) => this.markFound(target.checked);
    byId("mark").onchange = ({ target }) => this.mark([this.current], target.checked);
    byId("save").onclick = () => this.save();
  }

  // Applies the search, the filter and the order.
  find() {
    const tests = testsOf(byId("search").value);
    const matches = (row) => tests.every((test) => test(row));
    const passes = {
      all: () => true,
      playable: (row) => row.episode,
      marked: (row) => this.marks.has(row.number),
    }[byId("filter").value];
    const order = {
      number: (row) => row.number,
      shortest: (row) => row.length ?? -1,
      longest: (row) => -(row.length ?? -1),
      instruction: (row) => row.rank,
    }[byId("sort").value];
    this.found = this.rows.filter((row) => passes(row) && matches(row)).sort((a, b) => order(a) - order(b));
    this.turnTo(0);
  }

  turnTo(page) {
    const { length } = this.found;
    const last = Math.max(0, Math.ceil(length / PAGE_ROWS) - 1);
    this.page = Math.max(0, Math.min(page, last));
    const first = this.page * PAGE_ROWS;
    this.nodes = new Map(this.found.slice(first, first + PAGE_ROWS).map((row) => [row, this.rowNode(row)]));
    byId("episodes").replaceChildren(...this.nodes.values());
    byId("episodes").scrollTop = 0;
    byId("found").textContent = `Mark ${length === this.rows.length ? "all" : "these"} ${length.toLocaleString("en")}`;
    byId("page").textContent = `Page ${this.page + 1} of ${last + 1}`;
    byId("earlier").disabled = this.page === 0;
    byId("later").disabled = this.page === last;
    this.refresh();
  }

  rowNode(row) {
    const { number, length, texts, fault, episode } = row;
    const box = element("input", { type: "checkbox", autocomplete: "off", tabIndex: -1, ariaLabel: `Mark episode ${number}` });
    box.onchange = () => this.mark([row], box.checked);
    const frame = episode?.cameras.map((camera) => camera.frames[0]).find(Boolean);
    const facts = length === undefined ? "" : counted(length, "step") + (episode || fault ? "" : ", listed only");
    const words = element("div", {},
      element("b", {}, `Episode ${number}`), " ", element("span", { className: "quiet" }, facts),
      ...texts.map((text) => element("p", {}, text)),
      fault ? element("p", { className: "alarm" }, fault) : "");
    return element("div", { role: "row", onkeydown: (event) => this.onKey(event, row) },
      element("label", { role: "gridcell" }, box),
      element("div", { role: "gridcell", onclick: () => this.select(row) },
        words, frame ? element("img", { src: jpegUrl(frame), alt: "" }) : ""));
  }

  // Brings selection and marks up to date. One row is the list's only Tab stop.
  refresh() {
    const stop = this.nodes.has(this.current) ? this.current : this.nodes.keys().next().value;
    for (const [row, node] of this.nodes) {
      node.tabIndex = row === stop ? 0 : -1;
      node.ariaSelected = row === this.current;
      node.querySelector("input").checked = this.marks.has(row.number);
    }
    const marked = this.found.filter((row) => this.marks.has(row.number)).length;
    const { length } = this.found;
    Object.assign(byId("mark-all"), { checked: marked && marked === length, indeterminate: marked && marked < length, disabled: !length });
    byId("mark").checked = this.marks.has(this.current?.number);
    const place = this.found.indexOf(this.current);
    byId("previous").disabled = place <= 0;
    byId("next").disabled = place === length - 1;
    byId("save").disabled = !this.marks.size;
    byId("save").textContent = saveLabel(this.marks.size);
  }

  select(row) {
    if (row === this.current) return;
    this.current = row;
    this.refresh();
    this.onSelect(row);
  }

  // A key must act on the row with the focus. Returns whether another one was selected till now.
  selectFocused() {
    const before = this.current;
    for (const [row, node] of this.nodes) if (node === document.activeElement) this.select(row);
    return this.current !== before;
  }

  // Scrolls the list to a row, and leaves the document where it is.
  reveal(row) {
    if (!this.nodes.has(row)) this.turnTo(Math.floor(this.found.indexOf(row) / PAGE_ROWS));
    const node = this.nodes.get(row);
    if (!node) return null;
    const [list, { offsetTop, offsetHeight }] = [byId("episodes"), node];
    list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, offsetTop + offsetHeight - list.clientHeight));
    return node;
  }

  onKey(event, row) {
    // A click on a row's box leaves the focus in a row that is not the selected one.
    if (event.target.role !== "row" || event.altKey || event.ctrlKey || event.metaKey) return;
    const move = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    this.moveFrom(row, move).focus({ preventScroll: true });
  }

  // Selects the row that lies `move` places on in the list's order, and returns its node if there is one.
  moveFrom(row, move) {
    const next = this.found[Math.max(0, Math.min(this.found.indexOf(row) + move, this.found.length - 1))];
    if (!next) return null;
    this.select(next);
    return this.reveal(next);
  }

  mark(rows, isMarked) {
    for (const { number } of rows) this.marks[isMarked ? "add" : "delete"](number);
    this.refresh();
    this.onMark();
  }

  // It asks first, since one slip would lose marks that were made one by one.
  markFound(isMarked) {
    const question = `${isMarked ? "Mark" : "Unmark"} ${counted(this.found.length, "episode")}?`;
    const isWanted = !this.found.some((row) => this.marks.has(row.number)) || confirm(question);
    this.mark(isWanted ? this.found : [], isMarked);
  }

  // A file for `dlimp convert --exclude`. No character of a comment may end its line.
  save() {
    const lines = this.rows.filter((row) => this.marks.has(row.number)).map(({ entry, tag, texts, fault }) => {
      const comment = (fault ?? texts.join(" | ")).replace(/[\s\p{Cc}]+/gu, " ").trim();
      return `${entry}  # ${`${comment} ${tag}`.trim()}\n`;
    });
    const href = URL.createObjectURL(new Blob(lines, { type: "text/plain" }));
    element("a", { href, download: "exclude.txt" }).click();
  }
}
