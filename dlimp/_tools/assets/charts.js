// Line plots and histograms, as SVG that stretches to any width.

const WIDTH = 1000;
const HEIGHT = 100;
// Keeps the highest and lowest points of a line off the edge.
const INSET = 6;

// Children that are strings become text, never markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function drawing(shapes) {
  return shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" }, ...shapes);
}

function formatNumber(value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size > 0 && size < 1e-4)) return value.toExponential(2);
  return String(Number(size >= 1000 ? value.toFixed(1) : value.toPrecision(4)));
}

// The golden angle keeps neighbours apart, however many there are.
function colourOf(dimension) {
  return `hsl(${(215 + dimension * 137.5) % 360} 68% 48%)`;
}

// One array for each dimension, from float64 bytes that hold them end to end.
function decodeLines(base64, length) {
  const values = new Float64Array(Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)).buffer);
  return Array.from({ length: values.length / length }, (_, dimension) =>
    values.subarray(dimension * length, (dimension + 1) * length));
}

// A value that is not finite leaves a gap. "h0" makes a dot of a point that stands alone.
function linePath(values, xOf, yOf) {
  return Array.from(values, (value, step) => {
    if (!Number.isFinite(value)) return "";
    const point = `${xOf(step).toFixed(2)} ${yOf(value).toFixed(1)}`;
    return Number.isFinite(values[step - 1]) ? `L${point}` : `M${point}h0`;
  }).join("");
}

// Returns the figure, and `show(step)`, which moves its cursor. Pointing at a step calls `onSeek`.
function linePlot(name, lines, onSeek) {
  const length = lines[0].length;
  const finite = lines.flatMap((line) => Array.from(line.filter(Number.isFinite)));
  const low = finite.reduce((a, b) => Math.min(a, b), finite[0] ?? NaN);
  const high = finite.reduce((a, b) => Math.max(a, b), low);
  const shareOf = (step) => (length > 1 ? step / (length - 1) : 0.5);
  const yOf = (value) => INSET + (HEIGHT - 2 * INSET) * (high > low ? (high - value) / (high - low) : 0.5);
  const paths = lines.map((line, dimension) =>
    shape("path", { d: linePath(line, (step) => WIDTH * shareOf(step), yOf), stroke: colourOf(dimension) }));

  const cursor = element("div", { className: "cursor" });
  const chart = element("div", { className: "chart" }, drawing(paths), cursor);
  chart.onpointerdown = chart.onpointermove = (event) => {
    const box = chart.getBoundingClientRect();
    if (event.buttons) onSeek(Math.round(((event.clientX - box.left) / box.width) * (length - 1)));
  };

  const readings = lines.map(() => element("span"));
  const swatch = (dimension) =>
    element("b", { style: `color: ${colourOf(dimension)}` }, lines.length > 1 ? `■ ${dimension} ` : "");
  const legend = element("div", { className: "legend" },
    ...readings.map((reading, dimension) => element("span", {}, swatch(dimension), reading)));
  const gaps = lines.length * length - finite.length;
  const caption = element("figcaption", { className: "range" }, name,
    gaps ? element("span", { className: "alarm" }, `${gaps} NaN or infinite`) : "",
    element("span", {}, finite.length ? `${formatNumber(low)} to ${formatNumber(high)}` : ""));

  function show(step) {
    cursor.style.left = `calc((100% - 1px) * ${shareOf(step)})`;
    readings.forEach((reading, dimension) => { reading.textContent = formatNumber(lines[dimension][step]); });
  }
  return { node: element("figure", {}, caption, chart, legend), show };
}

function histogram({ key, dimension, low, high, counts }) {
  const most = Math.max(1, ...counts);
  const width = WIDTH / counts.length;
  const bars = counts.map((count, bin) => {
    // An outlier stays visible beside a tall bar.
    const height = count && Math.max(2, ((HEIGHT - INSET) * count) / most);
    const place = { x: bin * width, y: HEIGHT - height, width: 0.88 * width, height };
    return shape("rect", place, shape("title", {}, `${count} steps`));
  });
  const ends = [low, high].map((value) => element("span", {}, formatNumber(value)));
  return element("figure", {}, element("figcaption", {}, `${key}[${dimension}]`),
    drawing(bars), element("div", { className: "quiet range" }, ...ends));
}
