// The view of one variable.
import { Problem, get, pathOf, refOf, url, variablesOf, versionAt } from "./api.js";
import { heatMap, histogram, tiling } from "./charts.js";
import { alarm, card, cards, facts, html, note, quiet, table } from "./dom.js";
import { bytes, count, elementsIn, figure, figuresOf, plural, shape } from "./format.js";
import { opened, quoted, snippets } from "./snippets.js";
import { valuesCard } from "./values.js";

// Of the first axis and of the second.
const STRINGS_SHOWN = [50, 10];
// The server's limit for one answer.
const MAX_JSON_VALUES = 1e6;

export function sizeOf(variable) {
  const bits = variable.dtype === "string" ? 0 : Math.max(variable.dtype.match(/\d+/)?.[0] ?? 8, 8);
  return (elementsIn(variable.shape) * bits) / 8;
}

export async function variableView(place) {
  const version = await versionAt(place);
  const variables = await variablesOf(version);
  const variable =
    variables.find(({ name }) => name === place.name) ?? variables.find(({ key }) => key === place.name);
  if (!variable) throw new Problem(404, `No variable ${quoted(place.name)} in ${refOf(version)}.`);
  const path = pathOf(version) + url`/variables/${variable.name}`;
  const python = `values = ${opened(refOf(version))}[${quoted(variable.name)}][...]`;
  const heading = html("h1", {}, variable.name);
  const outline = [
    ...(variable.key === variable.name ? [] : [["Key", html("code", {}, variable.key)]]),
    ["Dtype", variable.dtype],
    ["Shape", shape(variable.shape)],
  ];

  if (variable.dtype === "string") {
    const slice = variable.shape.map((_, axis) => `:${STRINGS_SHOWN[axis] ?? 1}`).join(",");
    const query = { format: "json", ...(elementsIn(variable.shape) > MAX_JSON_VALUES && { slice }) };
    return [
      heading,
      card(null, facts(outline)),
      stringsCard(variable, await get(path, { format: "json", slice })),
      cards(partsCard(variable)),
      snippets(`${path}?${new URLSearchParams(query)}`, python),
    ];
  }
  const [found, values] = await Promise.all([
    get(pathOf(version) + url`/statistics/${variable.name}`),
    valuesCard(variable, path),
  ]);
  const apart = figuresOf([found.min, found.max, found.mean]);
  const moment = (value, write = apart) => (value === null ? "–" : write(value));
  const counted = (number) => (number ? alarm(count(number)) : "0");
  return [
    heading,
    card(
      null,
      facts([
        ...outline,
        ["Size", bytes(sizeOf(variable))],
        ["Min", moment(found.min)],
        ["Max", moment(found.max)],
        ["Mean", moment(found.mean)],
        ["Std. dev.", moment(found.std, figure)],
        ["Zeros", count(found.zeros)],
        ["NaN", counted(found.nan)],
        ["Infinite", counted(found.infinite)],
      ]),
      coverage(variable, found),
    ),
    values,
    variable.shape.length > 0 &&
      cards(
        found.histogram && card("Histogram", histogram(found)),
        found.count > 0 && card("Heat map", heatMap(found)),
        partsCard(variable),
      ),
    snippets(path, python, "variable.npy"),
  ];
}

// Says what the statistics are of, where that is not simply all the values.
function coverage({ dtype }, { count: total, nan, infinite, min, max }) {
  const isRounded = dtype.endsWith("int64") && Math.max(-min, max) > Number.MAX_SAFE_INTEGER;
  const finite = plural(total - nan - infinite, "finite value");
  return [
    nan + infinite > 0 && note(`Min, max, mean, std. dev. and the histogram cover only the ${finite}.`),
    dtype.startsWith("complex") && note("These figures and the charts are of the complex values' magnitudes."),
    isRounded && note("These figures and the charts are of the values rounded to float64."),
  ];
}

function stringsCard(variable, { values, encoding, shape: shown }) {
  const rows = (shown.length ? values : [values]).map((row, number) => ({
    number,
    cells: [row].flat(Infinity),
  }));
  const columns = Array.from({ length: shown[1] ?? 1 }, (_, at) => ({
    title: shown.length > 1 ? at : "",
    cell: ({ cells }) => at < cells.length && html("code", {}, quoted(cells[at])),
  }));
  const isWhole = elementsIn(shown) === elementsIn(variable.shape);
  return card(
    `Strings (${encoding})`,
    !isWhole && note(`These are the first ${shape(shown)} of ${shape(variable.shape)}.`),
    table("strings", [{ title: "", cell: ({ number }) => quiet(number) }, ...columns], rows),
  );
}

function partsCard(variable) {
  const { picture, axes, drawn } = tiling(variable);
  const columns = [
    { title: "Offset", cell: (part) => shape(part.offset) },
    { title: "Shape", cell: (part) => shape(part.shape) },
  ];
  const view = `Axis ${axes[0]} runs down, and axis ${axes[1]} across.`;
  return card(
    `Saved in ${plural(variable.parts.length, "part")}`,
    picture,
    variable.shape.length > 2 && variable.parts.length > 1 && note(view),
    drawn < variable.parts.length && [
      note(`The picture shows ${count(drawn)} of the parts. Here are all:`),
      html("div", { class: "scrolls", tabindex: 0 }, table("parts", columns, variable.parts)),
    ],
  );
}
