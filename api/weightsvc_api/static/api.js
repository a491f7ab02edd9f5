// Talking to the server that served this page, under whatever prefix that was.
import { token } from "./token.js";

export const server = new URL("..", import.meta.url).href.replace(/\/$/, "");

let pending = new AbortController();
let latest = {};

// Ends the requests that are under way, downloads among them, and drops what earlier ones brought.
export function forgetAnswers() {
  pending.abort();
  pending = new AbortController();
  latest = {};
}

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export async function request(path, query = {}, method = "GET") {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  // After Back, a browser would answer from its cache unchecked, even for a token that is gone.
  const options = { method, headers, cache: "no-store", signal: pending.signal };
  const response = await fetch(`${server}${path}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new Problem(0, `Cannot reach ${server}.`);
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Problem(response.status, problem.detail ?? `The server answered ${response.status}.`);
}

// Integers that a JavaScript number would round, those beyond 2 ** 53, come as BigInts.
export async function get(path, query) {
  const text = await (await request(path, query)).text();
  const revive = (_, value, { source } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;
  // Parsing with a reviver takes several times as long.
  return JSON.parse(text, /[:,[]\s*-?\d{16}/.test(text) ? revive : undefined);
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

export const refOf = ({ model, number }) => `${model}:${number}`;
export const hrefOf = ({ model, number }) => url`#/${model}/${number}`;
export const pathOf = ({ model, number }) => url`/v1/models/${model}/versions/${number}`;
export const versionAt = ({ model, selector }) => get(url`/v1/models/${model}/versions/${selector}`);

// Versions never change, so going back and forth within one fetches its list once.
export async function variablesOf(version) {
  if (latest.digest !== version.digest) {
    const variables = await list(`${pathOf(version)}/variables`);
    latest = { digest: version.digest, variables };
  }
  return latest.variables;
}
