// The numbers in the metadata of a model's versions, and which version is the best by each.

const COUNTERS = ["epoch", "step"];
const SHOWN_AT_FIRST = 3;
// JSON has no such numbers, so they are stored as text.
const NOT_FINITE = /^([+-]?)(nan|inf|infinity)$/i;
// `push --metadata` keeps such a number as text, since it might be the name of a release.
const WITH_TRAILING_ZERO = /^-?\d+\.\d+0$/;
// SaveVersion has the same rule, in best.py. A name's last word decides, but for these that may follow it.
const QUALIFIERS =
  /(_(\d+|at|top\d*|k|score|rate|epoch|step|mean|avg|macro|micro|weighted|train|val|eval|test))+$/;
const LOWER_IS_BETTER = /(loss|error|cross_?entropy|_(mae|mse|rmse|mape|msle))\d*$/;
const HIGHER_IS_BETTER = /_(acc|accuracy|auc|auroc|precision|recall|m?io_?u|f1|fbeta|r2)\d*$/;
const REVERSED = /_(neg|negative|minus|inv|inverse)_|^_1_/;

// Undefined where the version lacks the metric.
export function valueOf(version, name) {
  const value = version.metadata[name];
  if (typeof value === "number") return value;
  if (typeof value !== "string") return undefined;
  if (WITH_TRAILING_ZERO.test(value)) return Number(value);
  const [, sign, word] = value.match(NOT_FINITE) || [];
  return word && (word.toLowerCase() === "nan" ? NaN : Number(`${sign}Infinity`));
}

// The most telling first: those of the validation set, and losses before others.
export function metricsOf(versions) {
  const numbersIn = (version) =>
    Object.keys(version.metadata).filter((name) => valueOf(version, name) !== undefined);
  const rank = (name) =>
    4 * COUNTERS.includes(name) + 2 * !/^(val|valid|validation|eval)[_/]/i.test(name) + !/loss$/i.test(name);
  return [...new Set(versions.flatMap(numbersIn))].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
}

export function usualMetrics(names) {
  const telling = names.filter((name) => !COUNTERS.includes(name));
  const losses = telling.filter((name) => /^(val_)?loss$/.test(name));
  return [...new Set([...losses, ...telling])].slice(0, SHOWN_AT_FIRST);
}

// Returns "lowest" or "highest", or "" where the name does not settle which is the best.
export function usualGoal(name) {
  const words = name.match(/[A-Z]*[a-z]+\d*|[A-Z]+\d*|\d+/g) ?? [];
  const stem = `_${words.join("_")}`.toLowerCase().replace(QUALIFIERS, "");
  if (REVERSED.test(stem)) return "";
  if (LOWER_IS_BETTER.test(stem)) return "lowest";
  return HIGHER_IS_BETTER.test(stem) ? "highest" : "";
}

// The earliest among equals.
export function bestOf(versions, name, goal) {
  const cost = (version) => valueOf(version, name) * (goal === "lowest" ? 1 : -1);
  const finite = goal ? versions.filter((version) => Number.isFinite(cost(version))) : [];
  return finite.reduce((best, version) => (cost(version) < cost(best) ? version : best), finite[0]);
}
