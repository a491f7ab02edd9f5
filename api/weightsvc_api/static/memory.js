// What Back brings back of a view: its open scopes, the lengths of its lists and its scroll position.

const KEY = "weightsvc views";
const KEPT = 50;
const views = new Map(JSON.parse(sessionStorage.getItem(KEY)));
let current = {};

// Each entry of the browser's history has its own, so a link always leads to a fresh view.
export function enter() {
  if (!history.state) history.replaceState({ view: String(Math.random()) }, "");
  current = views.get(history.state.view) ?? {};
  views.set(history.state.view, current);
}

// Keys hold the names of scopes, which must not stay in a tab's storage after the user signs out in another.
const hashOf = (key) =>
  [...key].reduce((hash, letter) => Math.imul(hash ^ letter.codePointAt(0), 16777619), 1);

export const recall = (key) => current[hashOf(key)];
export const remember = (key, value) => (current[hashOf(key)] = value);

export function forgetViews() {
  views.clear();
  sessionStorage.removeItem(KEY);
  enter();
}

// For what belongs in a link that is shared, such as a search or an order.
export function keepInUrl(query) {
  history.replaceState(history.state, "", location.hash.split("?")[0] + (query.size ? `?${query}` : ""));
}

history.scrollRestoration = "manual";
addEventListener("pagehide", () => sessionStorage.setItem(KEY, JSON.stringify([...views].slice(-KEPT))));
