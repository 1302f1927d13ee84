// Plays one episode, and keeps every view of it at the same step.

// Up to this many action dimensions start apart, since a gripper's 0 and 1 would flatten the rest.
const MOST_APART = 16;

// The name and shape of every camera of the page. Each keeps its room in an episode that lacks it.
function camerasOf(episodes) {
  const aspects = new Map();
  for (const { name, aspect } of episodes.flatMap((episode) => episode.cameras)) aspects.set(name, aspects.get(name) ?? aspect);
  return [...aspects].map(([name, aspect]) => ({ name, aspect: aspect ?? 4 / 3 }));
}

function cameraView({ name, aspect }, frames, pictureSteps) {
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
  const picture = element("div", { className: "picture", style: `aspect-ratio: ${aspect}` }, image, missing);
  return { node: element("figure", {}, caption, picture), show };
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

// Says why an episode does not play.
function remarkOn({ number, fault, episode }, command) {
  if (fault) return [element("p", { className: "alarm" }, fault)];
  if (episode) return ["It has no steps."];
  return ["It is listed only. To play it, run this and reload the page:", element("code", {}, `${command} --episodes ${number}-${number}`)];
}

class Player {
  // In steps, with a fraction while playing.
  position = 0;
  animation = null;

  // `kept` maps a key to how it is plotted, in every episode.
  constructor({ fps, command, episodes, list }, kept) {
    Object.assign(this, { fps, command, kept, cameras: camerasOf(episodes) });
    byId("cameras").style.setProperty("--count", this.cameras.length);
    byId("instructions").hidden = !list.texts.length && !episodes.some((each) => each.instructions.length || each.fault);
    new ResizeObserver(() => byId("values").style.setProperty("--stage-height", `${byId("stage").offsetHeight}px`)).observe(byId("stage"));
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
    const plots = (section, usual = "together") => within(section).map((each) => {
      if (!this.kept.has(each.key)) this.kept.set(each.key, {});
      return keyPlots(each, this.kept.get(each.key), usual, (step) => this.seek(step));
    });
    const framesOf = ({ name }) => cameras.find((camera) => camera.name === name)?.frames ?? [];
    const sections = {
      instructions: instructions.filter(([, runs]) => runs.some(([, text]) => text)).map(instructionView),
      cameras: this.cameras.map((camera) => cameraView(camera, framesOf(camera), pictureSteps)),
      state: plots("state"),
      actions: plots("actions", hasFewActions ? "apart" : "together"),
      others: plots("others"),
      bookkeeping: plots("bookkeeping"),
      notes: notes.map(noteView),
    };
    for (const [id, views] of Object.entries(sections)) byId(id).replaceChildren(...views.map((view) => view.node));
    this.views = Object.values(sections).flat();
    this.length = length;

    byId("heading").textContent = `Episode ${row.number}`;
    byId("remark").replaceChildren(...(length ? [] : remarkOn(row, this.command)));
    if (length && row.fault) byId("instructions").prepend(element("p", { className: "alarm" }, row.fault));
    document.querySelector("main").classList.toggle("still", !length);
    byId("step").max = this.lastStep;
    if (!length) this.setPlaying(false);
    this.seek(0);
    for (const view of this.views) view.settle?.();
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
