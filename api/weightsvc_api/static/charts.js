// Small charts: a histogram, a heat map, and the parts of a variable.
import { html, note, svg } from "./dom.js";
import { count, figuresOf, shape } from "./format.js";

export const [WIDTH, HEIGHT] = [340, 190];
const MAX_PARTS_DRAWN = 2000;
const [BLUE, WHITE, RED] = [
  [33, 102, 172],
  [247, 247, 247],
  [190, 60, 30],
];
// style.css repeats these for the legend.
const NOT_FINITE = { nan: "#000", infinite: "#19c37d" };

export const chart = (label, ...content) =>
  svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label }, content);
export const text = (x, y, anchor, content) => svg("text", { x, y, "text-anchor": anchor }, content);
export const rule = (x1, x2, y) => svg("line", { x1, x2, y1: y, y2: y, class: "axis" });
export const extent = (values) => [
  values.reduce((a, b) => Math.min(a, b)),
  values.reduce((a, b) => Math.max(a, b)),
];

// Halved, since the span of two large numbers may not be a number.
export function scale([low, high], from, to) {
  return (value) =>
    low === high ? (from + to) / 2 : from + ((value / 2 - low / 2) / (high / 2 - low / 2)) * (to - from);
}

export function histogram({ histogram: counts, min, max }) {
  const [width, floor, tallest] = [WIDTH / counts.length, HEIGHT - 20, Math.max(...counts)];
  const edges = Array.from({ length: counts.length + 1 }, (_, bin) =>
    min === max ? min : min * (1 - bin / counts.length) + max * (bin / counts.length),
  );
  const labels = edges.map(figuresOf(edges));
  const [first, last] = [min, max].map(figuresOf([min, max]));
  const bar = (size, bin) => {
    // A lone outlier should show.
    const height = size && Math.max(((floor - 6) * size) / tallest, 1.5);
    return svg(
      "rect",
      { x: bin * width, y: floor - height, width: width - 0.8, height, class: "mark" },
      svg("title", {}, `${count(size)} from ${labels[bin]} to ${labels[bin + 1]}`),
    );
  };
  const ends = [text(0, HEIGHT - 4, "start", first), text(WIDTH, HEIGHT - 4, "end", last)];
  return chart("Histogram", counts.map(bar), rule(0, WIDTH, floor), ends);
}

function canvasOf(colours, attributes) {
  const canvas = html("canvas", { width: colours[0].length, height: colours.length, ...attributes });
  const pen = canvas.getContext("2d");
  colours.forEach((row, y) =>
    row.forEach((colour, x) => {
      pen.fillStyle = colour;
      pen.fillRect(x, y, 1, 1);
    }),
  );
  return canvas;
}

// White is zero, or for values of one sign the end that is nearest to it.
export function heatMap({ heat_map: rows, not_finite: marks, min, max, nan, infinite }) {
  const white = Math.min(Math.max(0, min), max);
  const reach = Math.max(white / 2 - min / 2, max / 2 - white / 2) || 1;
  const colourOf = (value) => {
    const depth = Math.abs(value / 2 - white / 2) / reach;
    return `rgb(${(value < white ? BLUE : RED).map((full, at) => WHITE[at] + (full - WHITE[at]) * depth)})`;
  };
  const colours = (rows ?? marks).map((row, y) =>
    row.map((value, x) => NOT_FINITE[marks?.[y][x]] ?? colourOf(value)),
  );
  const ramp = Array.from({ length: 65 }, (_, at) => colourOf(min * (1 - at / 64) + max * (at / 64)));
  const end = (value) => html("span", {}, figuresOf([min, max])(value));
  const key = (kind, label) => html("span", { class: `key ${kind}` }, label);
  return [
    canvasOf(colours, { role: "img", "aria-label": "Heat map" }),
    rows && html("div", { class: "legend" }, end(min), canvasOf([ramp], { "aria-hidden": true }), end(max)),
    html(
      "div",
      { class: "legend" },
      nan > 0 && key("nan", "NaN"),
      infinite > 0 && key("infinite", "Infinite"),
    ),
    note("Each cell shows its most extreme value. Columns are the last axis."),
  ];
}

// Seen along the two axes that are cut most. Parts that lie behind others are not drawn.
export function tiling({ shape: sizes, parts }) {
  const cuts = (axis) => new Set(parts.map((part) => part.offset[axis])).size;
  const axes = [...sizes.keys()]
    .sort((a, b) => cuts(b) - cuts(a))
    .slice(0, 2)
    .sort((a, b) => a - b);
  const [down, across] = axes;
  const span = (part, axis, length) =>
    sizes[axis]
      ? [part.offset[axis], part.shape[axis]].map((at) => (at * (length - 2)) / sizes[axis])
      : [0, length - 2];
  const box = (part) => {
    const [[x, width], [y, height]] = [span(part, across, WIDTH), span(part, down, HEIGHT)];
    const label = `${shape(part.shape)} at ${shape(part.offset)}`;
    return [
      svg("rect", { x: x + 1, y: y + 1, width, height, class: "part" }, svg("title", {}, label)),
      height > 16 && width > 6.5 * label.length && text(x + width / 2, y + height / 2 + 5, "middle", label),
    ];
  };
  const isInFront = (part) => part.offset.every((at, axis) => at === 0 || axes.includes(axis));
  const drawn = parts.filter(isInFront).slice(0, MAX_PARTS_DRAWN);
  return { picture: chart("Parts", drawn.map(box)), axes, drawn: drawn.length };
}
