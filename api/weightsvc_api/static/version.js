// The views of one version: its scopes, one of its variables, and its difference from another.
import { Problem, get, server, url, variablesOf } from "./api.js";
import { heatMap, histogram, tiling } from "./charts.js";
import {
  bytes,
  card,
  count,
  facts,
  figure,
  gradually,
  html,
  link,
  plural,
  quiet,
  shape,
  tagged,
  time,
} from "./dom.js";
import { quoted, refOf, snippets } from "./snippets.js";
import { scopeTree } from "./tree.js";

const STRINGS_SHOWN = 50;

const pathOf = (version) => url`/v1/models/${version.model}/versions/${version.number}`;
const hrefOf = (version, name) => url`#/${version.model}/${version.number}/variables/${name}`;
const fetchVersion = ({ model, selector }) => get(url`/v1/models/${model}/versions/${selector}`);
const elementsIn = (variable) => variable.shape.reduce((a, b) => a * b, 1);

function sizeOf(variable) {
  const bits = variable.dtype === "string" ? 0 : Math.max(variable.dtype.match(/\d+/)?.[0] ?? 8, 8);
  return (elementsIn(variable) * bits) / 8;
}

export async function versionView(place) {
  const version = await fetchVersion(place);
  const variables = await variablesOf(version);
  const size = (inside) =>
    html("span", { class: "size" }, bytes(inside.reduce((sum, one) => sum + sizeOf(one), 0)));
  const row = (variable, label = variable.name) =>
    html(
      "div",
      { class: "row" },
      link(hrefOf(version, variable.name), label, { class: "name" }),
      variable.parts.length > 1 && quiet(plural(variable.parts.length, "part")),
      quiet(`${variable.dtype} ${shape(variable.shape)}`),
      variable.dtype === "string" ? html("span", { class: "size" }) : size([variable]),
    );

  const results = html("div", { id: "variables" });
  const show = (search) => {
    const words = search.toLowerCase().split(/\s+/).filter(Boolean);
    if (!words.length)
      return results.replaceChildren(
        scopeTree(variables, row, (inside) => [quiet(plural(inside.length, "variable")), size(inside)]),
      );
    const found = variables.filter(({ name }) => words.every((word) => name.toLowerCase().includes(word)));
    results.replaceChildren(
      quiet(`${plural(found.length, "variable")} found`),
      gradually(html("div"), found, (one) => row(one)),
    );
  };
  const oninput = ({ target: { value } }) => {
    history.replaceState(
      null,
      "",
      url`#/${place.model}/${place.selector}` + (value && `?${new URLSearchParams({ search: value })}`),
    );
    show(value);
  };
  const search = place.query.get("search") ?? "";
  show(search);

  const metadata = Object.entries(version.metadata).map(([name, value]) => [
    name,
    typeof value === "number" ? figure(value) : typeof value === "string" ? value : JSON.stringify(value),
  ]);
  return [
    html("h1", {}, `${version.model}:${version.number}`, tagged(version.tags)),
    card(
      null,
      facts([
        ["Created", time(version.created)],
        ["Variables", count(version.variables)],
        ["Size", bytes(version.size)],
        ["Shared", bytes(version.size - version.new_size)],
        ["Digest", html("code", { title: version.digest }, version.digest.slice(0, 16))],
      ]),
    ),
    metadata.length > 0 && card("Metadata", facts(metadata)),
    card(
      null,
      html(
        "form",
        { onsubmit: (event) => event.preventDefault() },
        html("input", {
          type: "search",
          value: search,
          placeholder: "Search variables",
          "aria-label": "Search variables",
          oninput,
        }),
      ),
      results,
    ),
    card(
      "Compare with an older version",
      compareForm(version, version.number > 1 ? `${version.model}:${version.number - 1}` : ""),
    ),
    snippets(
      `${pathOf(version)}/export`,
      `weightsvc.open(${refOf(version.model, version.number)}).read()`,
      "model.safetensors",
    ),
  ];
}

export async function variableView(place) {
  const version = await fetchVersion(place);
  const variable = (await variablesOf(version)).find(({ name }) => name === place.name);
  if (!variable)
    throw new Problem(404, `No variable ${quoted(place.name)} in ${version.model}:${version.number}.`);
  const path = pathOf(version) + url`/variables/${variable.name}`;
  const python = `weightsvc.open(${refOf(version.model, version.number)})[${quoted(variable.name)}][...]`;
  const heading = html("h1", {}, variable.name);
  const outline = [
    ["Dtype", variable.dtype],
    ["Shape", shape(variable.shape)],
  ];
  const parts = card(`Saved in ${plural(variable.parts.length, "part")}`, tiling(variable));

  if (variable.dtype === "string") {
    const slice = variable.shape.map((_, axis) => (axis ? ":1" : `:${STRINGS_SHOWN}`)).join(",");
    const { values, encoding } = await get(path, { format: "json", slice });
    const first = card(
      `The first strings (${encoding})`,
      html(
        "pre",
        {},
        [values]
          .flat(Infinity)
          .map((text) => quoted(text))
          .join("\n"),
      ),
    );
    return [
      heading,
      card(null, facts(outline)),
      html("div", { class: "cards" }, first, parts),
      snippets(`${path}?format=json`, python),
    ];
  }
  const found = await get(pathOf(version) + url`/statistics/${variable.name}`);
  const alarm = (number) => html("span", { class: number ? "alarm" : "" }, count(number));
  const moments = { Min: found.min, Max: found.max, Mean: found.mean, "Std. dev.": found.std };
  const legend =
    "The most extreme value in each cell: blue below zero, red above. Columns are the last axis.";
  return [
    heading,
    card(
      null,
      facts([
        ...outline,
        ["Size", bytes(sizeOf(variable))],
        ...Object.entries(moments).map(([name, value]) => [name, value === null ? "–" : figure(value)]),
        ["Zeros", count(found.zeros)],
        ["NaN", alarm(found.nan)],
        ["Infinite", alarm(found.infinite)],
      ]),
    ),
    html(
      "div",
      { class: "cards" },
      found.histogram && [
        card("Histogram", histogram(found)),
        card("Heat map", heatMap(found), html("p", {}, quiet(legend))),
      ],
      parts,
    ),
    snippets(path, python, "variable.npy"),
  ];
}

export async function diffView(place) {
  const [version, against] = [await fetchVersion(place), place.query.get("against") ?? ""];
  const found = await get(`${pathOf(version)}/diff`, { against });
  const items = [
    ...found.added.map((name) => ({ name, kind: "added" })),
    ...found.removed.map((name) => ({ name, kind: "removed" })),
    ...Object.entries(found.renamed).map(([old, name]) => ({ name, kind: "renamed", detail: `was ${old}` })),
    ...Object.entries(found.changed).map(([name, change]) => describe(name, change)),
  ];
  const tally = (some) => [
    Object.entries(Object.groupBy(some, (item) => item.kind)).map(([kind, { length }]) =>
      html("span", { class: kind }, `${count(length)} ${kind}`),
    ),
    some.some((item) => item.alarm) && html("span", { class: "alarm" }, "not finite"),
  ];
  const row = (item, label) =>
    html(
      "div",
      { class: "row" },
      item.kind === "removed"
        ? html("span", { class: "name" }, label)
        : link(hrefOf(version, item.name), label, { class: "name" }),
      item.detail && quiet(item.detail),
      item.alarm && html("span", { class: "alarm" }, item.alarm),
      html("span", { class: `size ${item.kind}` }, item.kind),
    );
  const other = quoted(`${server}/${against}`);
  return [
    html("h1", {}, `${against} → ${version.model}:${version.number}`),
    card(
      null,
      compareForm(version, against),
      html("div", { class: "row" }, quiet(`${count(found.unchanged.length)} unchanged`), tally(items)),
    ),
    card("By scope", items.length ? scopeTree(items, row, tally) : quiet("Every variable is the same.")),
    snippets(
      `${pathOf(version)}/diff?${new URLSearchParams({ against })}`,
      `weightsvc.diff(${other}, ${refOf(version.model, version.number)})`,
    ),
  ];
}

function describe(name, change) {
  const [before, after] = [change.old_shape, change.new_shape].map(shape);
  const join = (...phrases) => phrases.filter(Boolean).join(", ");
  const detail = join(
    before !== after && `${before} → ${after}`,
    change.old_dtype !== change.new_dtype && `${change.old_dtype} → ${change.new_dtype}`,
    change.largest !== null && `largest ${figure(change.largest)}`,
    change.relative !== null && `relative ${figure(change.relative)}`,
  );
  const alarm = join(
    change.nan && `${count(change.nan)} NaN`,
    change.infinite && `${count(change.infinite)} infinite`,
  );
  return { name, kind: before === after ? "changed" : "reshaped", detail, alarm };
}

function compareForm(version, value) {
  const input = html("input", {
    value,
    required: "",
    placeholder: "MODEL:VERSION",
    "aria-label": "The older version",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = url`#/${version.model}/${version.number}/diff?against=${input.value.trim()}`;
  };
  return html("form", { onsubmit }, input, html("button", {}, "Compare"));
}
