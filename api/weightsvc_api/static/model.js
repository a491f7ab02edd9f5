// The views of one model: its versions with their metrics, and its history.
import { hrefOf, list, refOf, url } from "./api.js";
import { alarm, card, cards, html, link, note, quiet, table, tagged } from "./dom.js";
import { bytes, count, figuresOf, plural, share, time } from "./format.js";
import { keepInUrl } from "./memory.js";
import { bestOf, metricsOf, usualGoal, usualMetrics, valueOf } from "./metrics.js";
import { metricPlot } from "./plot.js";
import { quoted, snippets } from "./snippets.js";

function heading(model, shown) {
  const tab = (href, text) => link(href, text, { "aria-current": text === shown && "page" });
  const tabs = [tab(url`#/${model}`, "Versions"), tab(url`#/${model}?history`, "History")];
  return [html("h1", {}, model), html("div", { class: "tabs" }, tabs)];
}

// The query holds the user's choices: `metric`s, the `sort` and its `order`, and each `best.METRIC`.
export async function versionsView({ model, query }) {
  const path = url`/v1/models/${model}/versions`;
  const versions = await list(path);
  const names = metricsOf(versions);
  const picked = () =>
    query.has("metric") ? query.getAll("metric").filter((name) => names.includes(name)) : usualMetrics(names);
  const [plots, rows] = [html("div"), html("div")];

  function show() {
    const metrics = picked().map((name) => {
      const goal = query.get(`best.${name}`) ?? usualGoal(name);
      const figure = figuresOf(versions.map((version) => valueOf(version, name)));
      return { name, goal, figure, best: bestOf(versions, name, goal) };
    });
    plots.replaceChildren(
      cards(versions.length > 1 && metrics.map((one) => plotCard(versions, one, choose))),
    );
    rows.replaceChildren(versionTable(versions, metrics, query, choose));
  }

  // The controls are made anew, so the one in use gets the focus back.
  function choose(choices) {
    for (const [name, values] of Object.entries(choices)) {
      query.delete(name);
      for (const value of [values].flat()) query.append(name, value);
    }
    keepInUrl(query);
    const { id } = document.activeElement;
    show();
    document.getElementById(id)?.focus();
  }

  const checkbox = (name) => {
    const onchange = ({ target }) => {
      const metric = target.checked ? [...picked(), name] : picked().filter((other) => other !== name);
      choose({ metric: metric.length ? metric : "" });
    };
    return html(
      "label",
      {},
      html("input", { type: "checkbox", checked: picked().includes(name), onchange }),
      name,
    );
  };
  show();
  return [
    ...heading(model, "Versions"),
    names.length > 0 && html("fieldset", {}, html("legend", {}, "Metrics"), names.map(checkbox)),
    names.length > 0 && plots,
    card(null, rows),
    snippets(path, `print(registry.versions(${quoted(model)}))`),
  ];
}

function plotCard(versions, { name, goal, figure, best }, choose) {
  const points = versions
    .map((version) => ({ version, value: valueOf(version, name), isBest: version === best }))
    .filter(({ value }) => value !== undefined);
  const broken = points.filter(({ value }) => !Number.isFinite(value));
  const option = (value, text) => html("option", { value, selected: value === goal }, text);
  const select = html(
    "select",
    {
      id: `best ${name}`,
      "aria-label": `Which ${name} is the best`,
      onchange: ({ target }) => choose({ [`best.${name}`]: target.value }),
    },
    option("", usualGoal(name) ? "No best" : "Which is best?"),
    [option("lowest", "Lowest is best"), option("highest", "Highest is best")],
  );
  const first = broken[0]?.version;
  return card(
    null,
    html("div", { class: "title" }, html("h2", {}, name), select),
    metricPlot(name, points),
    !goal && !usualGoal(name) && note("Is lower or higher better? The name does not say, so choose above."),
    best &&
      html(
        "p",
        {},
        star(),
        " Best: ",
        link(hrefOf(best), refOf(best)),
        `, at ${figure(valueOf(best, name))}`,
      ),
    first &&
      html(
        "p",
        {},
        alarm(`× NaN or infinite in ${plural(broken.length, "version")}, first in `),
        link(hrefOf(first), refOf(first)),
      ),
  );
}

const star = () => html("span", { class: "best", role: "img", "aria-label": "best", title: "The best" }, "★");

function versionTable(versions, metrics, query, choose) {
  const before = new Map(versions.map((version, at) => [version, versions[at - 1]]));
  const compare = (version, older) =>
    older && link(hrefOf(version) + url`/diff?against=${refOf(older)}`, `Compare with ${older.number}`);
  const metricColumn = ({ name, goal, figure, best }) => ({
    key: `metric.${name}`,
    title: name,
    isNumber: true,
    firstOrder: goal === "highest" ? "descending" : "ascending",
    value: (version) => valueOf(version, name),
    cell(version) {
      const value = valueOf(version, name);
      if (!Number.isFinite(value)) return value !== undefined && alarm(figure(value));
      const given = version.metadata[name];
      return [version === best && [star(), " "], typeof given === "bigint" ? count(given) : figure(value)];
    },
  });
  const columns = [
    {
      key: "number",
      title: "Version",
      cell: (version) => [link(hrefOf(version), refOf(version), { class: "name" }), tagged(version.tags)],
    },
    ...metrics.map(metricColumn),
    { title: "Created", cell: (version) => time(version.created) },
    { title: "Author", cell: (version) => version.author },
    { key: "variables", title: "Variables", isNumber: true, cell: (version) => count(version.variables) },
    { key: "size", title: "Size", isNumber: true, cell: (version) => bytes(version.size) },
    { key: "new_size", title: "Stored", isNumber: true, cell: stored },
    { title: "", cell: (version) => compare(version, before.get(version)) },
  ];

  const sorting = columns.find(({ key }) => key === query.get("sort")) ?? columns[0];
  const isAscending = query.get("order") === "ascending" && sorting.key === query.get("sort");
  const [order, otherOrder] = isAscending ? ["ascending", "descending"] : ["descending", "ascending"];
  const sortable = (column) => {
    const next = column === sorting ? otherOrder : (column.firstOrder ?? "descending");
    const onclick = () => choose({ sort: column.key, order: next });
    const title = html("button", { id: `sort ${column.key}`, onclick }, column.title);
    return column.key ? { ...column, title, sorted: column === sorting && order } : column;
  };
  // What is missing or not finite comes last, in either order.
  const value = sorting.value ?? ((version) => version[sorting.key]);
  const { true: finite = [], false: others = [] } = Object.groupBy(versions, (one) =>
    Number.isFinite(value(one)),
  );
  finite.sort((a, b) => (value(a) - value(b)) * (isAscending ? 1 : -1));
  return table("versions", columns.map(sortable), [...finite, ...others]);
}

// What its push added to the store. The rest it shares with other versions.
export const stored = (version) => [
  bytes(version.new_size),
  quiet(` ${share(version.new_size, version.size)}`),
];

export async function historyView({ model }) {
  const path = url`/v1/models/${model}/history`;
  const version = (number) => link(hrefOf({ model, number }), refOf({ model, number }), { class: "name" });
  function describe({ action, version: number, tag, previous, is_rollback: isRollback }) {
    const was = previous !== null && [", from ", version(previous)];
    if (action === "tag")
      return [isRollback ? "Rolled back" : "Moved", tagged([tag]), " to ", version(number), was];
    if (action === "untag") return ["Removed", tagged([tag]), was];
    return [{ save: "Saved ", delete: "Deleted ", undelete: "Undeleted " }[action], version(number)];
  }
  const columns = [
    { title: "When", cell: (event) => time(event.time) },
    { title: "Who", cell: (event) => event.actor ?? quiet("unknown") },
    { title: "What", cell: describe },
  ];
  return [
    ...heading(model, "History"),
    card(null, html("div", { class: "history" }, table("history", columns, await list(path)))),
    snippets(path, `print(registry.history(${quoted(model)}))`),
  ];
}
