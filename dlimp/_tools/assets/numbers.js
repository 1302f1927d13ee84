// Lines of numbers: decoding them, and printing them with the digits that they need.

const ARRAYS = { f8: Float64Array, i8: BigInt64Array, u8: BigUint64Array };

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const isFiniteValue = (value) => typeof value === "bigint" || Number.isFinite(value);

// Four digits and three decimals at least, and enough to show a typical `change` of the value.
function formatNumber(value, change) {
  if (typeof value === "bigint" || !Number.isFinite(value) || !value) return String(value);
  const magnitude = Math.floor(Math.log10(Math.abs(value)));
  if (magnitude < -4 || magnitude > 20) return value.toExponential(2);
  const decimals = change ? Math.min(1 - Math.floor(Math.log10(change)), 9) : 0;
  return String(Number(value.toFixed(Math.max(3, 3 - magnitude, decimals))));
}

function rangeOf(values) {
  const finite = values.filter(isFiniteValue);
  const low = finite.reduce((a, b) => (b < a ? b : a), finite[0] ?? NaN);
  return [low, finite.reduce((a, b) => (b > a ? b : a), low)];
}

function typicalChange(values) {
  const changes = Float64Array.from(values, (value, step) => Math.abs(Number(value - (values[step - 1] ?? value))));
  const sorted = changes.filter((change) => change > 0 && change < Infinity).sort();
  return sorted[sorted.length >> 1];
}

// One line for each dimension, from bytes that hold them end to end.
function decodeLines({ labels, type, values: base64 }) {
  const all = new ARRAYS[type](Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)).buffer);
  const length = all.length / labels.length;
  return labels.map((label, dimension) => {
    const values = all.subarray(dimension * length, (dimension + 1) * length);
    const gaps = length - values.filter(isFiniteValue).length;
    return { label, dimension, values, gaps, range: rangeOf(values), change: typicalChange(values) };
  });
}
