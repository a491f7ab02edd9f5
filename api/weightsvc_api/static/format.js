// Numbers, sizes and times as text.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const shape = (sizes) => `[${sizes.join(", ")}]`;
export const elementsIn = (sizes) => sizes.reduce((a, b) => a * b, 1);
export const time = (text) =>
  new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

const FEWEST_DIGITS = 4;
const rounded = (number, digits) => Number(number.toPrecision(digits));
// Most numbers here began as float32, whose 0.1 is 0.10000000149011612. Those that need few digits,
// such as 4000000.25, may be float64, and stand only for themselves.
const standsFor = (short, number) =>
  short === number || (Math.fround(short) === number && rounded(number, 12) !== number);
const isPlain = (number) => Math.abs(number) >= 1e-3 && Math.abs(number) < 1e9;
// Up to the first decimal, so that no zero stands in for a digit.
const leadingDigits = (number) => (isPlain(number) ? String(Math.trunc(Math.abs(number))).length + 1 : 1);

// Writes a number with so many significant digits.
// Zeros at the end are kept only if it was rounded, so that 0.2500 does not pass for 0.25.
function written(number, digits) {
  if (!Number.isFinite(number)) return String(number);
  if (Number.isSafeInteger(number)) return count(number);
  const short = rounded(number, digits);
  const isExact = standsFor(short, number);
  if (!isPlain(number)) return isExact ? short.toExponential() : number.toExponential(digits - 1);
  const text = isExact ? String(short) : number.toPrecision(digits);
  return text.replace(/\d+/, (whole) => count(Number(whole)));
}

// Returns a function that writes any of these numbers, with enough digits to tell it from the rest and from 1.
export function figuresOf(numbers) {
  const sorted = [...new Set([-1, 1, ...numbers.filter(Number.isFinite)])].sort((a, b) => a - b);
  const places = new Map(sorted.map((number, at) => [number, at]));
  return (number) => {
    const at = places.get(number);
    const neighbours = [sorted[at - 1], sorted[at + 1]].filter(Number.isFinite);
    let digits = Math.max(FEWEST_DIGITS, leadingDigits(number));
    while (neighbours.some((other) => rounded(other, digits) === rounded(number, digits))) digits++;
    return written(number, digits);
  };
}

// Writes a number that stands alone.
export const figure = (number) => figuresOf([number])(number);

// Writes all the digits that a number has.
export function exact(number) {
  if (typeof number === "bigint") return count(number);
  let digits = leadingDigits(number);
  while (Number.isFinite(number) && !standsFor(rounded(number, digits), number)) digits++;
  return written(number, digits);
}

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  for (; size >= 999.5 && units.length > 1; size /= 1000) units.shift();
  return `${Number(size.toPrecision(3))} ${units[0]}`;
}

export function share(part, whole) {
  const percent = whole ? (100 * part) / whole : 0;
  if (percent > 99 && percent < 100) return ">99%";
  return percent > 0 && percent < 0.1 ? "<0.1%" : `${Number(percent.toFixed(percent < 10 ? 1 : 0))}%`;
}
