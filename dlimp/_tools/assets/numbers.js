// Lines of numbers: decoding them, and printing them with the digits that they need.

const ARRAYS = { f8: Float64Array, i8: BigInt64Array, u8: BigUint64Array };

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const isFiniteValue = (value) => typeof value === "bigint" || Number.isFinite(value);

// Three digits and three decimals at least, and enough to tell apart the values within a `range`.
function formatNumber(value, [low, high]) {
  if (typeof value === "bigint" || !Number.isFinite(value) || !value) return String(value);
  const magnitudeOf = (number) => Math.floor(Math.log10(Math.abs(number)));
  if (magnitudeOf(value) < -4 || magnitudeOf(value) > 20) return value.toExponential(2);
  const smallest = Math.min(magnitudeOf(value), high > low ? magnitudeOf(high - low) : 0);
  return String(Number(value.toFixed(Math.max(3, Math.min(2 - smallest, 9)))));
}

function rangeOf(values) {
  const finite = values.filter(isFiniteValue);
  const low = finite.reduce((a, b) => (b < a ? b : a), finite[0] ?? NaN);
  return [low, finite.reduce((a, b) => (b > a ? b : a), low)];
}

// One line for each dimension, from bytes that hold them end to end.
function decodeLines({ labels, type, values: base64 }) {
  const all = new ARRAYS[type](Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)).buffer);
  const length = all.length / labels.length;
  return labels.map((label, dimension) => {
    const values = all.subarray(dimension * length, (dimension + 1) * length);
    const gaps = length - values.filter(isFiniteValue).length;
    return { label, dimension, values, gaps, range: rangeOf(values) };
  });
}
