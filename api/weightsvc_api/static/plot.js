// A metric over the versions of a model. Pointing names the nearest version, and a click opens it.
import { hrefOf, refOf } from "./api.js";
import { HEIGHT, WIDTH, chart, extent, rule, scale, text } from "./charts.js";
import { html, svg } from "./dom.js";
import { figuresOf } from "./format.js";

// Beyond this, plain points are only corners of the curve.
const MAX_MARKS = 2000;
const MAX_LABELS = 8;
// Values that span more than this factor get a logarithmic axis.
const MAX_LINEAR_SPAN = 1000;
// What is not finite lies in a band above the rest.
const [BAND, TOP, BOTTOM] = [7, 30, HEIGHT - 26];

// A point has a `version`, its `value`, and whether that `isBest`.
export function metricPlot(name, points) {
  const finite = points.map(({ value }) => value).filter(Number.isFinite);
  const figure = figuresOf(finite);
  const describe = ({ version, value }) => `${[refOf(version), ...version.tags].join(" ")} = ${figure(value)}`;
  const [low, high] = finite.length ? extent(finite) : [0, 0];
  const isLogarithmic = low > 0 && high > MAX_LINEAR_SPAN * low;
  const stretch = isLogarithmic ? Math.log : (value) => value;
  const ticks = finite.length ? [...new Set([low, high])] : [];
  const left = 14 + 6.5 * Math.max(3, ...ticks.map((value) => figure(value).length));
  const numbers = extent(points.map(({ version }) => version.number));
  const [toX, toY] = [scale(numbers, left + 4, WIDTH - 10), scale([low, high].map(stretch), BOTTOM, TOP)];
  const placed = points.map((point) => ({
    ...point,
    title: describe(point),
    x: toX(point.version.number),
    y: Number.isFinite(point.value) ? toY(stretch(point.value)) : BAND,
  }));

  // The curve breaks where a value is not finite.
  const steps = placed.map(({ x, y }, at) =>
    y === BAND ? "" : `${placed[at - 1]?.y > BAND ? "L" : "M"}${x},${y}`,
  );
  const isNotable = (point) => point.isBest || point.version.tags.length > 0;
  const [notable, plain] = [placed.filter(isNotable), placed.filter((point) => !isNotable(point))];
  const hasNaN = points.some(({ value }) => Number.isNaN(value));
  const radius = points.length > 100 ? 1.5 : 2.5;
  const [cursor, hint] = [svg("path", { class: "cursor" }), html("p", { class: "quiet hint" })];
  const picture = chart(
    `${name} by version`,
    ticks.map((value) => [
      rule(left, WIDTH, toY(stretch(value))),
      text(left - 6, toY(stretch(value)) + 4, "end", figure(value)),
    ]),
    isLogarithmic && text(left - 6, (TOP + BOTTOM) / 2, "end", "log"),
    finite.length < points.length && text(left - 6, BAND + 4, "end", hasNaN ? "NaN" : "∞"),
    numbers.map((number, side) => text(toX(number), HEIGHT - 6, side ? "end" : "start", `version ${number}`)),
    svg("path", { d: steps.join(""), class: "curve" }),
    plain.filter(({ y }) => points.length <= MAX_MARKS || y === BAND).map((point) => mark(point, radius)),
    notable.map((point) => mark(point, 4)),
    labels(notable.filter(({ version }) => version.tags.length).slice(-MAX_LABELS)),
    cursor,
  );

  function nearest({ clientX, clientY }) {
    const at = new DOMPoint(clientX, clientY).matrixTransform(picture.getScreenCTM().inverse());
    // Large marks draw the pointer to them.
    const distance = (point) => Math.hypot(point.x - at.x, point.y - at.y) - 4 * isNotable(point);
    return placed.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  }
  picture.addEventListener("pointermove", (event) => {
    const point = nearest(event);
    cursor.setAttribute("d", `M${point.x},0V${BOTTOM + 4}M${point.x - 6},${point.y}h12`);
    hint.textContent = point.title;
  });
  picture.addEventListener("pointerleave", () => {
    cursor.removeAttribute("d");
    hint.textContent = "";
  });
  picture.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || !event.detail) return;
    event.preventDefault();
    location.hash = hrefOf(nearest(event).version);
  });
  return html("div", { class: "plot" }, picture, hint);
}

// The keyboard reaches each version in the table, and skips these.
function mark(point, radius) {
  const { x, y, isBest, version } = point;
  const kind = isBest ? "best" : version.tags.length ? "tagged" : "";
  const drawn =
    y === BAND
      ? svg("path", { d: `M${x - 3},${y - 3}l6,6m0,-6l-6,6`, class: "broken" })
      : svg("circle", { cx: x, cy: y, r: radius + isBest, class: `mark ${kind}` });
  return svg(
    "a",
    { href: hrefOf(version), tabindex: -1, "aria-hidden": true },
    svg("title", {}, point.title),
    drawn,
  );
}

// One that would cover another is left out.
function labels(points) {
  const clashes = (a, b) => Math.abs(a.x - b.x) < 44 && Math.abs(a.y - b.y) < 12;
  return points
    .filter((point, at) => !points.slice(at + 1).some((other) => clashes(point, other)))
    .map(({ x, y, version }) => {
      const anchor = x > WIDTH - 40 ? "end" : "middle";
      return svg(
        "text",
        { x, y: y === BAND ? y + 15 : y - 9, "text-anchor": anchor, class: "label" },
        version.tags.join(" "),
      );
    });
}
