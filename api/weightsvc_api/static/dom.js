// Building the page. Whatever comes from the registry becomes a text node, and never markup.

export const html = (tag, ...rest) => filled(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

function filled(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

export const link = (href, text, attributes) => html("a", { href, ...attributes }, text);
export const quiet = (text) => html("span", { class: "quiet" }, text);
export const tagged = (tags) => tags.map((tag) => html("span", { class: "tag" }, tag));
export const card = (title, ...content) => html("section", {}, title && html("h2", {}, title), content);

export function facts(pairs) {
  return html(
    "dl",
    {},
    pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}

const AT_ONCE = 200;

// Appends items a few at a time, so that a list of any length is quick.
export function gradually(parent, items, render, buttonGoesIn = parent) {
  let shown = 0;
  const button = html("button", { onclick: showMore });
  function showMore() {
    button.remove();
    parent.append(...items.slice(shown, (shown += AT_ONCE)).map(render));
    button.textContent = `Show more (${count(items.length - shown)} left)`;
    if (shown < items.length) buttonGoesIn.append(button);
  }
  showMore();
  return parent;
}

// A heading that starts with "#" is that of a column of numbers.
export function table(headings, items, cellsOf) {
  const style = (column) => (headings[column].startsWith("#") ? { class: "number" } : {});
  const head = html(
    "tr",
    {},
    headings.map((text, column) => html("th", style(column), text.replace(/^#/, ""))),
  );
  const body = html("tbody");
  const holder = html("div", {}, html("table", {}, html("thead", {}, head), body));
  gradually(
    body,
    items,
    (item) =>
      html(
        "tr",
        {},
        cellsOf(item).map((cell, at) => html("td", style(at), cell)),
      ),
    holder,
  );
  return holder;
}

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const shape = (sizes) => `[${sizes.join(", ")}]`;
export const time = (text) =>
  new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export function figure(number) {
  if (Number.isInteger(number) && Math.abs(number) < 1e15) return count(number);
  const isPlain = Math.abs(number) >= 1e-3 && Math.abs(number) < 1e6;
  return isPlain ? String(Number(number.toPrecision(4))) : number.toExponential(2);
}

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  for (; size >= 999.5 && units.length > 1; size /= 1000) units.shift();
  return `${Number(size.toPrecision(3))} ${units[0]}`;
}
