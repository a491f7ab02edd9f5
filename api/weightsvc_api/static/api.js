// Talking to the server that served this page, under whatever prefix that was.

export const server = new URL("..", import.meta.url).href.replace(/\/$/, "");

// For this tab only, and never in a URL.
const KEY = `weightsvc token ${server}`;
export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (secret) => sessionStorage.setItem(KEY, secret),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export async function get(path, query = {}) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  const response = await fetch(`${server}${path}?${new URLSearchParams(query)}`, { headers }).catch(() => {
    throw new Problem(0, `Cannot reach ${server}.`);
  });
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({}));
  throw new Problem(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

export async function list(path) {
  const pages = [await get(path, { limit: 10000 })];
  while (pages.at(-1).next !== null) pages.push(await get(path, { limit: 10000, cursor: pages.at(-1).next }));
  return pages.flatMap((page) => page.items);
}

// A tagged template whose values are encoded, all but the slashes in them.
export function url(texts, ...values) {
  const encode = (value) => String(value).split("/").map(encodeURIComponent).join("/");
  return String.raw(texts, ...values.map(encode));
}

let latest = {};

// Versions never change, so going back and forth within one fetches its list once.
export async function variablesOf(version) {
  if (latest.digest !== version.digest) {
    const variables = await list(url`/v1/models/${version.model}/versions/${version.number}/variables`);
    latest = { digest: version.digest, variables };
  }
  return latest.variables;
}
