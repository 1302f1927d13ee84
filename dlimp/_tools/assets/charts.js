// Line plots and histograms, as SVG that stretches to any width.
// A view is a `node`, and `show(step)`, which brings it up to date. Some also have `settle()`, to be
// called once the node is in the document.

const WIDTH = 1000;
const HEIGHT = 100;
// Keeps the highest and lowest points of a line off the edge.
const INSET = 6;
// In pixels. A finger that moves less may be about to scroll.
const LEAST_DRAG = 6;

function drawing(shapes) {
  return shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" }, ...shapes);
}

// The golden angle keeps neighbours apart. In OKLCH, one lightness gives all hues a like contrast.
function colourOf(dimension) {
  return `oklch(var(--line-lightness) 0.14 ${(260 + dimension * 137.5) % 360})`;
}

function nameOf(key, label) {
  return label && !label.startsWith("[") ? `${key}: ${label}` : key + label;
}

// A value that is not finite leaves a gap. "h0" makes a dot of a point that stands alone.
function linePath(values, xOf, yOf) {
  return Array.from(values, (value, step) => {
    if (!isFiniteValue(value)) return "";
    const point = `${xOf(step).toFixed(2)} ${yOf(value).toFixed(1)}`;
    return isFiniteValue(values[step - 1]) ? `L${point}` : `M${point}h0`;
  }).join("");
}

// A mouse seeks as it presses. A finger seeks by a tap or a sideways drag, so that it can scroll.
function seekByPointer(chart, onShare) {
  let start = null;
  let isDragging = false;
  function seekTo({ clientX }) {
    const box = chart.getBoundingClientRect();
    onShare((clientX - box.left) / box.width);
  }
  chart.onpointerdown = (event) => {
    if (event.button) return;
    start = event;
    isDragging = event.pointerType === "mouse";
    chart.setPointerCapture(event.pointerId);
    if (isDragging) seekTo(event);
  };
  chart.onpointermove = (event) => {
    if (!start) return;
    const [across, down] = [event.clientX - start.clientX, event.clientY - start.clientY].map(Math.abs);
    isDragging ||= across > Math.max(LEAST_DRAG, down);
    if (isDragging) seekTo(event);
  };
  chart.onpointerup = (event) => {
    if (start) seekTo(event);
    start = null;
  };
  chart.onpointercancel = () => { start = null; };
}

function readingOf({ values, range }) {
  const node = element("span", { className: "reading" });
  return { node, show(step) { node.textContent = formatNumber(values[step], range); } };
}

// The lines on one scale, under a cursor. Pointing at a step calls `onSeek`.
function linePlot(key, lines, onSeek) {
  const [{ label, values: { length } }] = lines;
  const [low, high] = rangeOf(lines.flatMap((line) => line.range));
  const shareOf = (step) => (length > 1 ? step / (length - 1) : 0.5);
  const yOf = (value) => INSET + (HEIGHT - 2 * INSET) * (high > low ? Number(high - value) / Number(high - low) : 0.5);
  const paths = lines.map(({ values, dimension }) =>
    shape("path", { d: linePath(values, (step) => WIDTH * shareOf(step), yOf), style: `stroke: ${colourOf(dimension)}` }));

  const cursor = element("div", { className: "cursor" });
  const gaps = lines.reduce((sum, line) => sum + line.gaps, 0);
  const chart = element("div", { className: "chart" }, drawing(paths), cursor,
    gaps ? element("span", { className: "alarm" }, `${gaps} NaN or infinite`) : "");
  seekByPointer(chart, (share) => onSeek(Math.round(share * (length - 1))));

  const reading = lines.length === 1 ? readingOf(lines[0]) : null;
  // An empty caption keeps the room, so that choosing a line leaves the legend where it is.
  const caption = element("figcaption", { className: "bar" });
  if (reading) caption.append(element("span", { className: "name" }, element("bdi", {}, nameOf(key, label))), reading.node);
  const limits = [low, high].map((value) => formatNumber(value, [low, high]));
  const scale = high > low ? limits.join(" to ") : `always ${limits[0]}`;
  const footer = element("div", { className: "quiet scale" }, isFiniteValue(low) ? scale : "");

  function show(step) {
    cursor.style.left = `calc((100% - 1px) * ${shareOf(step)})`;
    reading?.show(step);
  }
  return { node: element("figure", {}, caption, chart, footer), show };
}

// The plots of one key. It writes to `kept` what must hold from one episode to the next: the legend's
// size and scrolling, and a `choice` of "together", "apart", or the one dimension to follow.
function keyPlots(curves, kept, usualChoice, onSeek) {
  const { key } = curves;
  const choice = kept.choice ?? usualChoice;
  const lines = decodeLines(curves);
  if (lines.length === 1) return linePlot(key, lines, onSeek);

  const area = element("div", { className: "plots" });
  const readings = lines.map(readingOf);
  let plots;
  let shownStep = 0;
  function arrange(chosen) {
    const groups = chosen === "apart" ? lines.map((line) => [line]) : [lines[chosen] ? [lines[chosen]] : lines];
    plots = groups.map((group) => linePlot(key, group, onSeek));
    area.replaceChildren(...plots.map((plot) => plot.node));
    node.classList.toggle("apart", chosen === "apart");
  }
  function show(step) {
    shownStep = step;
    for (const view of [...plots, ...readings]) view.show(step);
  }
  // Radio buttons, so that a whole legend is one Tab stop.
  function option(value, ...children) {
    function onchange() {
      arrange(value);
      show(shownStep);
      kept.choice = value;
    }
    const input = element("input", { type: "radio", name: `plot ${key}`, value, checked: value === choice, onchange });
    return element("label", {}, input, ...children);
  }

  const entries = lines.map(({ label, dimension }) => option(dimension,
    element("span", { className: "name", style: `color: ${colourOf(dimension)}` }, label),
    readings[dimension].node));
  // Room for the longest name and reading, so that the legend keeps still as it plays.
  kept.letters ??= Math.max(...lines.map(({ label, range }) =>
    label.length + Math.max(9, ...range.map((value) => formatNumber(value, range).length))));
  const legend = element("div", { className: "legend", tabIndex: -1, style: `--entry-width: calc(${kept.letters}ch + 32px)` }, ...entries);
  legend.onscroll = () => { if (legend.clientHeight) kept.scroll = legend.scrollTop; };
  // Apart hides the legend, so it comes first, where the down arrow need not pass through it.
  const layouts = element("div", { className: "layouts" }, element("h3", {}, key), option("apart", "Apart"), option("together", "Together"));
  const node = element("div", { className: "key", role: "group", ariaLabel: key }, layouts, area, legend);
  // The browser would leave the keyboard's focus under the stage or the plot.
  node.addEventListener("focusin", ({ target }) => {
    if (!target.matches("input:focus-visible")) return;
    for (const part of [target.parentElement, target.value === "apart" ? layouts : node]) part.scrollIntoView({ block: "nearest" });
  });
  arrange(choice);
  return { node, show, settle() { legend.scrollTop = kept.scroll ?? 0; } };
}

function histogram({ key, label, low, high, counts }) {
  const most = Math.max(1, ...counts);
  const width = WIDTH / counts.length;
  const bars = counts.map((count, bin) => {
    // An outlier stays visible beside a tall bar.
    const height = count && Math.max(2, ((HEIGHT - INSET) * count) / most);
    const place = { x: bin * width, y: HEIGHT - height, width: 0.88 * width, height };
    return shape("rect", place, shape("title", {}, counted(count, "step")));
  });
  const ends = [low, high].map((value) => element("span", {}, formatNumber(value, [low, high])));
  return element("figure", {}, element("figcaption", {}, nameOf(key, label)),
    drawing(bars), element("div", { className: "quiet ends" }, ...ends));
}
