// Plays one episode, and keeps every view of it at the same step.

// Up to this many action dimensions start apart, since a gripper's 0 and 1 would flatten the rest.
const MOST_APART = 16;

function cameraView({ name, frames }, pictureSteps) {
  const image = element("img", { alt: name });
  const missing = element("div", { className: "missing" }, "no image");
  let shown;
  function show(step) {
    const frame = frames[pictureSteps.findLastIndex((start) => start <= step)];
    if (frame && frame !== shown) image.src = jpegUrl(frame);
    shown = frame;
    image.hidden = !frame;
    missing.hidden = Boolean(frame);
  }
  const caption = element("figcaption", { title: name }, element("bdi", {}, name));
  return { node: element("figure", {}, caption, image, missing), show };
}

function textView(runs, wrap) {
  const text = document.createTextNode("");
  function show(step) {
    const current = runs.findLast(([start]) => start <= step)[1] || "(empty)";
    // Rewriting it would undo the reader's selection.
    if (text.data !== current) text.data = current;
  }
  return { node: wrap(text), show };
}

function instructionView([key, runs]) {
  return textView(runs, (text) => element("p", {}, text, " ", element("span", { className: "quiet" }, key)));
}

function noteView([key, runs]) {
  return textView(runs, (text) =>
    element("div", { style: "display: contents" }, element("dt", {}, key), element("dd", {}, text)));
}

// Stands in for an episode that the page only lists.
function withoutContents({ texts }) {
  const instructions = texts.map((text) => ["", [[0, text]]]);
  return { length: 0, pictureSteps: [], cameras: [], curves: [], notes: [], instructions };
}

function remarkOn({ number, fault, episode }) {
  if (fault) return `It cannot be read: ${fault}`;
  if (!episode) return `It is listed only. To play it, run dlimp preview again with --episodes ${number}-${number}.`;
  const { length, pictureSteps, cameras } = episode;
  if (!length) return "It has no steps.";
  const isThinned = cameras.length && pictureSteps.length < length;
  return isThinned ? `Pictures are kept for ${pictureSteps.length} of the ${length} steps. --max-frames keeps more.` : "";
}

class Player {
  // In steps, with a fraction while playing.
  position = 0;
  animation = null;

  // `choices` maps a key to how it is plotted, in every episode.
  constructor(fps, choices) {
    Object.assign(this, { fps, choices });
    for (const option of byId("speed").options) {
      option.textContent = `${option.value}× (${Number((fps * option.value).toPrecision(4))} fps)`;
    }
    byId("play").onclick = () => this.setPlaying(!this.isPlaying);
    byId("step").oninput = ({ target }) => this.seek(Number(target.value));
  }

  get step() { return Math.floor(this.position); }
  get lastStep() { return Math.max(0, this.length - 1); }
  get isPlaying() { return this.animation !== null; }

  load(row) {
    const { length, pictureSteps, cameras, curves, instructions, notes } = row.episode ?? withoutContents(row);
    const within = (section) => curves.filter((each) => each.section === section);
    const hasFewActions = within("actions").flatMap((each) => each.labels).length <= MOST_APART;
    const plots = (section, usual = "together") => within(section).map((each) => keyPlots(
      each, this.choices.get(each.key) ?? usual, (choice) => this.choices.set(each.key, choice), (step) => this.seek(step)));
    const sections = {
      instructions: instructions.filter(([, runs]) => runs.some(([, text]) => text)).map(instructionView),
      cameras: cameras.map((camera) => cameraView(camera, pictureSteps)),
      state: plots("state"),
      actions: plots("actions", hasFewActions ? "apart" : "together"),
      others: plots("others"),
      bookkeeping: plots("bookkeeping"),
      notes: notes.map(noteView),
    };
    for (const [id, views] of Object.entries(sections)) byId(id).replaceChildren(...views.map((view) => view.node));
    this.views = Object.values(sections).flat();
    this.length = length;

    byId("cameras").style.setProperty("--count", cameras.length);
    byId("heading").textContent = `Episode ${row.number}`;
    byId("remark").textContent = remarkOn(row);
    document.querySelector("main").classList.toggle("still", !length);
    byId("step").max = this.lastStep;
    if (!length) this.setPlaying(false);
    this.seek(0);
  }

  seek(target) {
    this.position = Math.max(0, Math.min(target, this.lastStep));
    this.draw();
  }

  draw() {
    const { step } = this;
    byId("step").value = step;
    byId("position").textContent = this.length ? `step ${step} / ${this.lastStep}, ${(step / this.fps).toFixed(2)} s` : "";
    for (const view of this.views) view.show(step);
  }

  setPlaying(isAsked) {
    cancelAnimationFrame(this.animation);
    let before;
    const advance = (now) => {
      const { step } = this;
      const seconds = (now - (before ?? now)) / 1000;
      before = now;
      this.position = (this.position + seconds * this.fps * byId("speed").value) % this.length;
      if (this.step !== step) this.draw();
      this.animation = requestAnimationFrame(advance);
    };
    this.animation = isAsked && this.length ? requestAnimationFrame(advance) : null;
    byId("play").textContent = this.isPlaying ? "Pause" : "Play";
  }
}
