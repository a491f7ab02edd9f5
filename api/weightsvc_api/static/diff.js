// The view of what one version changed against another, the largest changes first.
import { get, hrefOf, list, pathOf, refOf, url, variablesOf, versionAt } from "./api.js";
import { alarm, card, html, link, note, problem, quiet } from "./dom.js";
import { count, elementsIn, figure, figuresOf, shape } from "./format.js";
import { opened, snippets } from "./snippets.js";
import { scopeTree } from "./tree.js";

const LEGEND =
  "Overall is the norm of the change over the norm of the old values. For a scope it covers all the floats that " +
  "both versions have, and no integers. What is not finite, replaced, new or grown from zeros comes first.";

export async function diffView(place) {
  const against = place.query.get("against") ?? "";
  const query = { against, overall: true };
  // Until the server has answered, the URL says which version is meant.
  let version = { model: place.model, number: place.selector };
  let offers = [];
  let found, variables, failure;
  try {
    version = await versionAt(place);
    offers = await comparisonsFor(version);
    [found, variables] = await Promise.all([get(`${pathOf(version)}/diff`, query), variablesOf(version)]);
  } catch (error) {
    if (error.status === 401) throw error;
    failure = error;
  }
  const heading = html("h1", {}, `${against} → ${refOf(version)}`);
  const form = compareForm(version, offers, against);
  if (failure) return [heading, card(null, form, problem(failure))];

  const movements = new Map(found.ranking.map((movement, at) => [movement.name, { ...movement, at }]));
  const items = [
    ...Object.entries(found.changed).map(([name, change]) => describe(name, change)),
    ...found.added.map((name) => ({ name, kind: "added" })),
    ...found.removed.map((name) => ({ name, kind: "removed" })),
    ...Object.entries(found.renamed).map(([old, name]) => ({ name, kind: "renamed", detail: `was ${old}` })),
  ].sort((a, b) => movements.get(a.name).at - movements.get(b.name).at);
  const overallOf = overallFigures(found);
  const totals = valuesByScope(variables);

  const row = (item, label) =>
    html(
      "div",
      { class: "row" },
      item.kind === "removed"
        ? html("span", { class: "name" }, label)
        : link(hrefOf(version) + url`/variables/${item.name}`, label, { class: "name" }),
      item.detail && quiet(item.detail),
      item.broken && alarm(item.broken),
      overallOf(item),
      html("span", { class: `size ${item.kind}` }, item.kind),
    );
  const files = Object.entries(found.files).map(([name, kind]) =>
    html("div", { class: "row" }, html("span", { class: "name" }, name), html("span", { class: kind }, kind)),
  );
  const unchanged = quiet(`${count(found.unchanged.length)} unchanged`);
  const tree = scopeTree(items, row, (inside, scope) => {
    const movement = movements.get(scope);
    return summary(inside, totals.get(scope), [reasonOf(movement), overallOf(movement)]);
  });
  return [
    heading,
    card(null, form, html("div", { class: "row" }, unchanged, summary(items, totals.get("")))),
    card("By scope", items.length ? [note(LEGEND), tree] : quiet("Every variable is the same.")),
    files.length > 0 && card("Files", files),
    snippets(
      `${pathOf(version)}/diff?${new URLSearchParams(query)}`,
      `changes = weightsvc.diff(${opened(against)}, ${opened(refOf(version))}, overall=True)\nprint(changes)`,
    ),
  ];
}

function valuesByScope(variables) {
  const totals = new Map();
  for (const { name, shape: sizes } of variables) {
    for (const end of [-1, ...Array.from(name.matchAll(/\//g), (slash) => slash.index)]) {
      const scope = name.slice(0, end + 1);
      totals.set(scope, (totals.get(scope) ?? 0) + elementsIn(sizes));
    }
  }
  return totals;
}

// Returns a function that shows how far a scope or a variable moved, apart from the others in its scope.
function overallFigures({ ranking, changed }) {
  const scopeOf = (name) => name.replace(/[^/]*\/?$/, "");
  const writers = new Map();
  for (const [scope, inside] of Map.groupBy(ranking, ({ name }) => scopeOf(name)))
    writers.set(scope, figuresOf(inside.map(({ name, overall }) => overall ?? changed[name]?.overall)));
  return ({ name, overall }) =>
    overall != null && html("b", {}, `overall ${writers.get(scopeOf(name))(overall)}`);
}

const reasonOf = ({ reason }) => reason && (reason === "not finite" ? alarm(reason) : html("b", {}, reason));

function summary(items, total, movement) {
  const elements = items.reduce((sum, item) => sum + (item.elements ?? 0), 0);
  return [
    elements > 0 && total > 0 && quiet(`${count(elements)} of ${count(total)} values`),
    movement,
    Object.entries(Object.groupBy(items, (item) => item.kind)).map(([kind, { length }]) =>
      html("span", { class: `size ${kind}` }, `${count(length)} ${kind}`),
    ),
  ];
}

function describe(name, change) {
  const [before, after] = [change.old_shape, change.new_shape].map(shape);
  const wasZero = change.largest > 0 && change.overall === null;
  const join = (...phrases) => phrases.filter(Boolean).join(", ");
  const detail = join(
    before !== after && `${before} → ${after}`,
    change.old_dtype !== change.new_dtype && `${change.old_dtype} → ${change.new_dtype}`,
    change.elements && `${count(change.elements)} of ${count(elementsIn(change.new_shape))} values`,
    change.largest !== null && `largest ${figure(change.largest)}`,
    wasZero && "from all zeros",
  );
  const broken = join(
    change.nan && `${count(change.nan)} NaN`,
    change.infinite && `${count(change.infinite)} infinite`,
  );
  const { elements, overall } = change;
  return {
    name,
    kind: before === after ? "changed" : "reshaped",
    detail,
    broken,
    elements,
    overall,
  };
}

// Lists what a version may be compared with: its parents in this registry, then the nearest other version.
export async function comparisonsFor(version) {
  const exists = (ref) => {
    const [, model, selector] = ref.match(/^([\w.-]+):([1-9]\d*)$/) ?? [];
    return model && versionAt({ model, selector }).then(Boolean, () => false);
  };
  async function nearest() {
    const previous = refOf({ ...version, number: version.number - 1 });
    if (await exists(previous)) return previous;
    const others = await list(url`/v1/models/${version.model}/versions`);
    const other =
      others.findLast(({ number }) => number < version.number) ??
      others.find(({ number }) => number > version.number);
    return other && refOf(other);
  }
  const [other, ...areHere] = await Promise.all([nearest(), ...version.parents.map(exists)]);
  return [...new Set([...version.parents.filter((_, at) => areHere[at]), other])].filter(Boolean);
}

export function compareForm(version, offers, value = offers[0]) {
  const hrefAgainst = (other) => hrefOf(version) + url`/diff?against=${other}`;
  const input = html("input", {
    value,
    required: "",
    placeholder: "MODEL:VERSION",
    "aria-label": "The other version",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    const other = input.value.trim();
    // A number or a tag alone is one of this model.
    const href = hrefAgainst(/[:@]/.test(other) ? other : `${version.model}:${other}`);
    // The browser does nothing for the URL that it is at, so a second try must announce itself.
    if (new URL(href, location).href === location.href) dispatchEvent(new PopStateEvent("popstate"));
    else location.hash = href;
  };
  const offer = (ref, at) => [
    at ? " or " : "Compare with ",
    link(hrefAgainst(ref), version.parents.includes(ref) ? `its parent ${ref}` : ref),
  ];
  return [
    html("form", { onsubmit }, input, html("button", {}, "Compare")),
    offers.length > 0 && note(offers.map(offer)),
  ];
}
