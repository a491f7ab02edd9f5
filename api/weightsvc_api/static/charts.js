// Small charts: a metric over versions, a histogram, a heat map, and the parts of a variable.
import { count, figure, html, shape, svg } from "./dom.js";

const [WIDTH, HEIGHT] = [340, 190];
const MAX_MARKS = 100;
const MAX_PARTS_DRAWN = 2000;

const chart = (label, ...content) =>
  svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label }, content);
const text = (x, y, anchor, content) => svg("text", { x, y, "text-anchor": anchor }, content);
const rule = (x1, x2, y) => svg("line", { x1, x2, y1: y, y2: y, class: "axis" });
const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];

// Halved, since the span of two large numbers may not be a number.
function scale([low, high], from, to) {
  return (value) =>
    low === high ? (from + to) / 2 : from + ((value / 2 - low / 2) / (high / 2 - low / 2)) * (to - from);
}

export function lineChart(name, points, hrefOf) {
  const [numbers, values] = [0, 1].map((side) => extent(points.map((point) => point[side])));
  const [x, y] = [scale(numbers, 66, WIDTH - 10), scale(values, HEIGHT - 28, 10)];
  const mark = ([number, value]) =>
    svg(
      "a",
      { href: hrefOf(number) },
      svg(
        "circle",
        { cx: x(number), cy: y(value), r: 3, class: "mark" },
        svg("title", {}, `${number}: ${figure(value)}`),
      ),
    );
  return chart(
    `${name} by version`,
    values.map((value) => [rule(60, WIDTH, y(value)), text(54, y(value) + 4, "end", figure(value))]),
    numbers.map((number) =>
      text(x(number), HEIGHT - 6, number === numbers[0] ? "start" : "end", `version ${number}`),
    ),
    svg("polyline", {
      points: points.map(([number, value]) => `${x(number)},${y(value)}`).join(" "),
      class: "curve",
    }),
    points.length <= MAX_MARKS && points.map(mark),
  );
}

export function histogram({ histogram: counts, min, max }) {
  const [width, floor, tallest] = [WIDTH / counts.length, HEIGHT - 20, Math.max(...counts)];
  const edge = (bin) => figure(min * (1 - bin / counts.length) + max * (bin / counts.length));
  const bar = (size, bin) => {
    // A lone outlier should show.
    const height = size && Math.max(((floor - 6) * size) / tallest, 1.5);
    return svg(
      "rect",
      { x: bin * width, y: floor - height, width: width - 0.8, height, class: "mark" },
      svg("title", {}, `${count(size)} from ${edge(bin)} to ${edge(bin + 1)}`),
    );
  };
  const ends = [text(0, HEIGHT - 4, "start", figure(min)), text(WIDTH, HEIGHT - 4, "end", figure(max))];
  return chart("Histogram", counts.map(bar), rule(0, WIDTH, floor), ends);
}

export function heatMap({ heat_map: rows, min, max }) {
  const canvas = html("canvas", {
    width: rows[0].length,
    height: rows.length,
    role: "img",
    "aria-label": "Heat map",
  });
  const [pen, reach] = [canvas.getContext("2d"), Math.max(-min, max) || 1];
  rows.forEach((row, y) =>
    row.forEach((value, x) => {
      const full = value < 0 ? [33, 102, 172] : [190, 60, 30];
      const mixed = full.map((channel) => 247 + ((channel - 247) * Math.abs(value)) / reach);
      pen.fillStyle = value === null ? "black" : `rgb(${mixed})`;
      pen.fillRect(x, y, 1, 1);
    }),
  );
  return canvas;
}

// Seen along the two axes that are cut most.
export function tiling({ shape: sizes, parts }) {
  const cuts = (axis) => new Set(parts.map((part) => part.offset[axis])).size;
  const [down, across] = [...sizes.keys()]
    .sort((a, b) => cuts(b) - cuts(a))
    .slice(0, 2)
    .sort((a, b) => a - b);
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
  return chart("Parts", parts.slice(0, MAX_PARTS_DRAWN).map(box));
}
