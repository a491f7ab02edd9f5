// The values of a small variable of numbers.
import { get } from "./api.js";
import { alarm, card, facts, html, quiet, table } from "./dom.js";
import { elementsIn, exact, plural, shape } from "./format.js";

// Enough for the bias of a large layer.
const MOST_VALUES = 1024;

export async function valuesCard(variable, path) {
  const total = elementsIn(variable.shape);
  if (total === 0 || total > MOST_VALUES) return null;
  const { values } = await get(path, { format: "json" });
  const cell = (value) => html("span", { class: "value" }, written(value));
  if (variable.shape.length === 0) return card("Value", cell(values));
  const columns = (width) => [
    { title: "", cell: ({ index }) => quiet(shape([...index, ":"])) },
    ...Array.from({ length: width }, (_, at) => ({ title: at, cell: ({ row }) => cell(row[at]) })),
  ];
  const content =
    variable.shape.length === 1
      ? facts(values.map((value, at) => [at, cell(value)]))
      : table("values", columns(variable.shape.at(-1)), rowsOf(values, variable.shape.length));
  return card(plural(total, "value"), html("div", { class: "scrolls values", tabindex: 0 }, content));
}

// Returns the runs along the last axis, each with its position on the other axes.
function rowsOf(values, rank, index = []) {
  if (rank === 1) return [{ index, row: values }];
  return values.flatMap((inner, at) => rowsOf(inner, rank - 1, [...index, at]));
}

function written(value) {
  if (Array.isArray(value)) {
    const [real, imaginary] = value.map((part) => exact(Number(part)));
    return `${real}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
  }
  if (typeof value === "boolean") return String(value);
  // NaN and the infinities come as text.
  return typeof value === "string" ? alarm(value) : exact(value);
}
