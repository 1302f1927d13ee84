// Chooses an episode and a step, and keeps every view of them in time.
// A view is a `node`, and `show(step)`, which brings it up to date.

const byId = (id) => document.getElementById(id);
const { fps, episodes, histograms } = JSON.parse(byId("data").textContent);
const jpegUrl = (base64) => `data:image/jpeg;base64,${base64}`;

let episode;
let views = [];
// In steps, with a fraction while playing.
let position = 0;
let animation = null;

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
  return { node: element("figure", {}, element("figcaption", {}, name), image, missing), show };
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
  return textView(runs, (text) => element("p", {}, element("span", { className: "quiet" }, key), text));
}

function noteView([key, runs]) {
  return textView(runs, (text) =>
    element("div", { style: "display: contents" }, element("dt", {}, key), element("dd", {}, text)));
}

function select(index) {
  episode = episodes[index];
  const { length, pictureSteps, cameras, curves } = episode;
  const together = ({ key, values }) => linePlot(key, decodeLines(values, length), seek);
  // Each on its own scale, or a gripper's 0 and 1 would flatten the arm's small steps.
  const apart = ({ key, values }) =>
    decodeLines(values, length).map((line, dimension) => linePlot(`${key}[${dimension}]`, [line], seek));
  const sections = {
    instructions: episode.instructions.filter(([, runs]) => runs.some(([, text]) => text)).map(instructionView),
    cameras: cameras.map((camera) => cameraView(camera, pictureSteps)),
    actions: curves.filter((curve) => curve.isAction).flatMap(apart),
    others: curves.filter((curve) => !curve.isAction).map(together),
    notes: episode.notes.map(noteView),
  };
  for (const [id, parts] of Object.entries(sections)) byId(id).replaceChildren(...parts.map((view) => view.node));
  views = Object.values(sections).flat();

  byId("cameras").style.setProperty("--count", cameras.length);
  const isThinned = cameras.length && pictureSteps.length < length;
  byId("thinned").textContent = isThinned
    ? `Pictures are kept for ${pictureSteps.length} of the ${length} steps. --max-frames keeps more.`
    : "";
  byId("step").max = lastStep();
  [...byId("episodes").children].forEach((button, i) => button.setAttribute("aria-current", i === index));
  seek(0);
}

function lastStep() {
  return Math.max(0, episode.length - 1);
}

function seek(target) {
  position = Math.max(0, Math.min(target, lastStep()));
  draw();
}

function draw() {
  const step = Math.floor(position);
  byId("step").value = step;
  byId("position").textContent = episode.length ? `step ${step} / ${lastStep()}` : "no steps";
  for (const view of views) view.show(step);
}

function setPlaying(isPlaying) {
  cancelAnimationFrame(animation);
  byId("play").textContent = isPlaying ? "Pause" : "Play";
  let before;
  function advance(now) {
    const step = Math.floor(position);
    const seconds = (now - (before ?? now)) / 1000;
    before = now;
    position = (position + seconds * fps * byId("speed").value) % (lastStep() + 1);
    if (Math.floor(position) !== step) draw();
    animation = requestAnimationFrame(advance);
  }
  animation = isPlaying ? requestAnimationFrame(advance) : null;
}

function episodeButton({ number, length, cameras, instructions }, index) {
  const frame = cameras.map((camera) => camera.frames[0]).find(Boolean);
  const instruction = instructions.flatMap(([, runs]) => runs.map(([, text]) => text)).find(Boolean);
  const words = element("span", {},
    element("span", {}, `Episode ${number} `, element("small", { className: "quiet" }, `${length} step${length === 1 ? "" : "s"}`)),
    element("span", { className: "quiet" }, instruction ?? ""));
  const thumbnail = frame ? element("img", { src: jpegUrl(frame), alt: "" }) : "";
  return element("button", { type: "button", onclick: () => select(index) }, thumbnail, words);
}

byId("play").onclick = () => setPlaying(animation === null);
byId("step").oninput = (event) => seek(Number(event.target.value));
document.onkeydown = (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target === byId("speed")) return;
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!move && event.key !== " ") return;
  event.preventDefault();
  setPlaying(!move && animation === null);
  seek(Math.floor(position) + (move ?? 0));
};

byId("episodes").append(...episodes.map(episodeButton));
byId("histograms").append(...histograms.map(histogram));
select(0);
