// The views of all models, and of one model's versions.
import { list, server, url } from "./api.js";
import { lineChart } from "./charts.js";
import { bytes, card, count, figure, html, link, quiet, table, tagged, time } from "./dom.js";
import { quoted, snippets } from "./snippets.js";

const MAX_CHARTS = 12;
const MAX_COLUMNS = 3;
const COUNTERS = ["epoch", "step"];

export async function modelsView() {
  const models = await list("/v1/models");
  const row = (model) => [
    link(url`#/${model.name}`, model.name, { class: "name" }),
    Object.entries(model.tags).map(([tag, number]) =>
      link(url`#/${model.name}/${number}`, `${tag} → ${number}`, { class: "tag" }),
    ),
    count(model.versions),
    link(url`#/${model.name}/${model.latest}`, model.latest),
    time(model.updated),
  ];
  const first = [
    html("p", {}, "Nothing is here yet. Push a checkpoint:"),
    html("pre", {}, `weightsvc push SOURCE ${server}/MODEL`),
  ];
  return [
    html("h1", {}, "Models"),
    card(
      null,
      models.length ? table(["Name", "Tags", "#Versions", "#Latest", "Updated"], models, row) : first,
    ),
    snippets("/v1/models", `weightsvc.connect(${quoted(server)}).models()`),
  ];
}

export async function versionsView({ model }) {
  const path = url`/v1/models/${model}/versions`;
  const versions = await list(path);
  const metrics = metricsOf(versions);
  const columns = [...metrics.keys()].slice(0, MAX_COLUMNS);
  const hrefOf = (number) => url`#/${model}/${number}`;
  const row = ([version, before]) => [
    [link(hrefOf(version.number), `${model}:${version.number}`, { class: "name" }), tagged(version.tags)],
    time(version.created),
    count(version.variables),
    bytes(version.size),
    [
      bytes(version.size - version.new_size),
      quiet(` ${Math.round(100 * (1 - version.new_size / (version.size || 1)))}%`),
    ],
    ...columns.map((name) =>
      typeof version.metadata[name] === "number" ? figure(version.metadata[name]) : "",
    ),
    before &&
      link(
        url`#/${model}/${version.number}/diff?against=${`${model}:${before.number}`}`,
        `Compare with ${before.number}`,
      ),
  ];
  const headings = [
    "Version",
    "Created",
    "#Variables",
    "#Size",
    "#Shared",
    ...columns.map((name) => `#${name}`),
    "",
  ];
  const charts = [...metrics].filter(([, points]) => points.length > 1).slice(0, MAX_CHARTS);
  return [
    html("h1", {}, model),
    charts.length > 0 &&
      html(
        "div",
        { class: "cards" },
        charts.map(([name, points]) => card(name, lineChart(name, points, hrefOf))),
      ),
    card(null, table(headings, versions.map((version, at) => [version, versions[at - 1]]).reverse(), row)),
    snippets(path, `weightsvc.connect(${quoted(server)}).versions(${quoted(model)})`),
  ];
}

function metricsOf(versions) {
  const metrics = new Map();
  for (const { number, metadata } of versions) {
    for (const [name, value] of Object.entries(metadata)) {
      if (typeof value !== "number" || COUNTERS.includes(name)) continue;
      if (!metrics.has(name)) metrics.set(name, []);
      metrics.get(name).push([number, value]);
    }
  }
  return metrics;
}
