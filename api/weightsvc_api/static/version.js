// The view of one version: where it came from, its files, and its variables by scope.
import { get, hrefOf, list, pathOf, refOf, request, url, variablesOf, versionAt } from "./api.js";
import { compareForm, comparisonsFor } from "./diff.js";
import { card, facts, gradually, html, link, problem, quiet, tagged } from "./dom.js";
import { bytes, count, exact, plural, shape, time } from "./format.js";
import { keepInUrl } from "./memory.js";
import { stored } from "./model.js";
import { hubSnippets, opened, snippets } from "./snippets.js";
import { scopeTree } from "./tree.js";
import { sizeOf } from "./variable.js";

export async function versionView(place) {
  const version = await versionAt(place);
  const path = pathOf(version);
  const [variables, files, offers, canExport, hub] = await Promise.all([
    variablesOf(version),
    list(`${path}/files`),
    comparisonsFor(version),
    // Not if it holds strings, or another type that safetensors lacks.
    request(`${path}/export`, {}, "HEAD").then(Boolean, () => false),
    // The rest of the view is of use even if the version's config is damaged.
    get(`${path}/hub`).catch(() => ({})),
  ]);
  const metadata = Object.entries(version.metadata).map(([name, value]) => [name, written(value)]);
  const python = `arrays = ${opened(refOf(version))}.read()`;
  return [
    html("h1", {}, refOf(version), tagged(version.tags)),
    card(
      null,
      facts([
        ["Created", time(version.created)],
        ["Author", version.author ?? quiet("unknown")],
        ["Parents", version.parents.length ? version.parents.map(parent) : quiet("none")],
        ["Variables", count(version.variables)],
        ["Size", bytes(version.size)],
        ["Stored", stored(version)],
        ["Digest", html("code", { title: version.digest }, version.digest.slice(0, 16))],
      ]),
    ),
    metadata.length > 0 && card("Metadata", facts(metadata)),
    hub.code && hubSnippets(hub.code),
    card(null, searchableVariables(version, variables, place.query)),
    files.length > 0 &&
      card(
        "Files",
        gradually("files", html("div"), files, (file) => fileRow(path, file)),
      ),
    card("Compare with another version", compareForm(version, offers)),
    canExport
      ? snippets(`${path}/export`, python, "model.safetensors")
      : snippets(`${path}/variables`, python),
  ];
}

function written(value) {
  if (typeof value === "string") return value;
  if (typeof value === "number" || typeof value === "bigint") return exact(value);
  return JSON.stringify(value, (_, inner) => (typeof inner === "bigint" ? JSON.rawJSON(inner) : inner));
}

// Only a version in this registry becomes a link. The rest is anybody's text.
function parent(source) {
  const [, model, number] = source.match(/^([\w.-]+):(\d+)$/) ?? [];
  return html("div", { class: "name" }, model ? link(hrefOf({ model, number }), source) : source);
}

// A plain link could not carry the token.
function fileRow(versionPath, { path, size }) {
  async function onclick() {
    try {
      const blob = await (await request(versionPath + url`/files/${path}`)).blob();
      const href = URL.createObjectURL(blob);
      html("a", { href, download: path.split("/").at(-1) }).click();
      URL.revokeObjectURL(href);
    } catch (error) {
      row.after(problem(error));
    }
  }
  const button = html("button", { class: "name link", title: "Download", onclick }, path);
  const row = html("div", { class: "row" }, button, html("span", { class: "size" }, bytes(size)));
  return row;
}

// Files and programs write a scope with dots or with slashes, so a search does not tell them apart.
const forSearch = (text) => text.toLowerCase().replaceAll(".", "/");
// All the keys of a TensorFlow checkpoint end alike, so that a search for "value" would find every one.
const searchedIn = ({ name, key }) => forSearch(`${name} ${key.replace("/.ATTRIBUTES/VARIABLE_VALUE", "")}`);

function searchableVariables(version, variables, query) {
  const size = (inside) =>
    html("span", { class: "size" }, bytes(inside.reduce((sum, one) => sum + sizeOf(one), 0)));
  const row = (variable, label = variable.name) =>
    html(
      "div",
      { class: "row" },
      link(hrefOf(version) + url`/variables/${variable.name}`, label, { class: "name" }),
      variable.parts.length > 1 && quiet(plural(variable.parts.length, "part")),
      quiet(`${variable.dtype} ${shape(variable.shape)}`),
      variable.dtype === "string" ? html("span", { class: "size" }) : size([variable]),
    );
  const results = html("div", { id: "variables" });
  function show(search) {
    const words = forSearch(search).split(/\s+/).filter(Boolean);
    if (!words.length)
      return results.replaceChildren(
        scopeTree(variables, row, (inside) => [quiet(plural(inside.length, "variable")), size(inside)]),
      );
    const found = variables.filter((variable) => {
      const text = searchedIn(variable);
      return words.every((word) => text.includes(word));
    });
    results.replaceChildren(
      quiet(`${plural(found.length, "variable")} found`),
      gradually(`found ${search}`, html("div"), found, (one) => row(one)),
    );
  }
  const oninput = ({ target: { value } }) => {
    keepInUrl(new URLSearchParams(value && { search: value }));
    show(value);
  };
  const [value, label] = [query.get("search") ?? "", "Search variables"];
  show(value);
  const input = html("input", { type: "search", value, placeholder: label, "aria-label": label, oninput });
  return [html("form", { onsubmit: (event) => event.preventDefault() }, input), results];
}
