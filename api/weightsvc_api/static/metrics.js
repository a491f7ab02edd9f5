// The numbers in the metadata of a model's versions, and which version is the best by each.

const COUNTERS = ["epoch", "step"];
const SHOWN_AT_FIRST = 3;
// JSON has no such numbers, so they are stored as text.
const NOT_FINITE = /^([+-]?)(nan|inf|infinity)$/i;
// `push --metadata` keeps such a number as text, since it might be the name of a release.
const WITH_TRAILING_ZERO = /^-?\d+\.\d+0$/;
// These patterns read a metric's name as "_words_like_these_". SaveVersion has the same rule, in best.py.
const LOWER_IS_BETTER =
  "loss_(\\w+_)?(io_?u|dice_score)|[a-z]*(loss|losses|errors?|cross_?entropy|xentropy)|mae|r?mse|mape|msle";
const HIGHER_IS_BETTER =
  "(m|mean|b|val|train|test|roc|pr)?(acc|accuracy|auc|auroc|aucroc|aucpr|precision|recall|io_?u)" +
  "|(f1|fbeta|r2)(score)?" +
  "|(f\\d?|dice|jaccard|kappa|mcc|m?_?ap|ndcg|bleu|rouge(_l|\\d)?|meteor|bert|clip|inception|ssim|psnr)_?score";
const METRIC = new RegExp(`_((?<lower>${LOWER_IS_BETTER})|${HIGHER_IS_BETTER})\\d*(?=_)`, "g");
// Words that turn a metric around, as in "neg_log_loss".
const REVERSED = /_(neg|negative|minus|inv|inverse|delta)_(?!log_likelihood)|^_1_/;
// Words that make something else of a metric before them, as in "loss_scale".
const DERIVED = new RegExp(
  "_(scale|scaler|scaling|weights?|coef|factor|steps|std|stdev|stddev|var|variance" +
    "|gap|diff|change|drop|decrease|reduction|gain|improvement)_",
);

// Undefined where the version lacks the metric.
export function valueOf(version, name) {
  const value = version.metadata[name];
  if (typeof value === "number" || typeof value === "bigint") return Number(value);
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

// Returns "lowest" or "highest" by the last known metric in a name, or "" if the name does not settle it.
export function usualGoal(metric) {
  const words = metric.replaceAll("@", "_at_").match(/[A-Z]*[a-z]+\d*|[A-Z]+\d*|\d+/g) ?? [];
  // In "fpr_at_95_recall", the recall is only a condition.
  const [subject] = words.join("_").toLowerCase().split("_at_");
  const name = `_${subject}_`;
  const metrics = [...name.matchAll(METRIC)];
  const last = metrics.at(-1);
  if (!last || REVERSED.test(name) || DERIVED.test(name.slice(last.index + last[0].length))) return "";
  if (last.groups.lower) return "lowest";
  // "loss_f1" may be a loss that is made of F1, or the F1 of a class that is called "loss".
  return metrics.some(({ groups }) => groups.lower) ? "" : "highest";
}

// The earliest among equals.
export function bestOf(versions, name, goal) {
  const cost = (version) => valueOf(version, name) * (goal === "lowest" ? 1 : -1);
  const finite = goal ? versions.filter((version) => Number.isFinite(cost(version))) : [];
  return finite.reduce((best, version) => (cost(version) < cost(best) ? version : best), finite[0]);
}
