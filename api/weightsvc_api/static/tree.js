// Named things by scope. A scope is rendered only once it is opened.
import { gradually, html } from "./dom.js";

// Up to this many, every scope starts open.
const FEW = 40;

export function scopeTree(items, renderItem, summarise, depth = 0, startsOpen = items.length <= FEW) {
  const children = new Map();
  for (const item of items) {
    const segments = item.name.split("/");
    const key = segments[depth] + (segments.length > depth + 1 ? "/" : "");
    if (!children.has(key)) children.set(key, []);
    children.get(key).push(item);
  }
  return gradually(html("div"), [...children], ([key, inside]) => {
    if (!key.endsWith("/")) return renderItem(inside[0], key);
    const scope = html(
      "details",
      {},
      html("summary", { class: "row" }, html("span", { class: "name" }, key), summarise(inside)),
    );
    const fill = () =>
      scope.children.length > 1 ||
      scope.append(scopeTree(inside, renderItem, summarise, depth + 1, startsOpen));
    scope.addEventListener("toggle", fill);
    scope.open = startsOpen || children.size === 1;
    if (scope.open) fill();
    return scope;
  });
}
