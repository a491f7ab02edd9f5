// The user's token. Each tab has its own, and any tab can end them all.
//
// A tab that is closed or shows another site keeps its sessionStorage, which no other tab can clear. So the token
// lies there XORed with random bytes, and those lie in localStorage. Neither half says anything without the other.

const KEY = `weightsvc token ${new URL("..", import.meta.url)}`;
// Closed tabs leave their random bytes behind, so only the newest are kept.
const MASKS_KEPT = 100;
const listeners = [];

const masks = () => new Map(JSON.parse(localStorage.getItem(KEY)));
const xor = (bytes, mask) => Array.from(bytes, (byte, at) => byte ^ mask[at]);

export const token = {
  get() {
    const { id, masked } = JSON.parse(sessionStorage.getItem(KEY)) ?? {};
    const mask = masks().get(id);
    return mask ? String.fromCharCode(...xor(masked, mask)) : null;
  },
  set(secret) {
    const bytes = new TextEncoder().encode(secret);
    const mask = [...crypto.getRandomValues(new Uint8Array(bytes.length))];
    const id = Math.random();
    localStorage.setItem(KEY, JSON.stringify([...masks().set(id, mask)].slice(-MASKS_KEPT)));
    sessionStorage.setItem(KEY, JSON.stringify({ id, masked: xor(bytes, mask) }));
  },
  // In this tab only.
  forget: () => sessionStorage.removeItem(KEY),
};

// The listener is called when the user signs out, in this tab or in another.
export const onSignOut = (listener) => listeners.push(listener);

export function signOut() {
  localStorage.removeItem(KEY);
  signOutThisTab();
}

function signOutThisTab() {
  token.forget();
  for (const listener of listeners) listener();
}

addEventListener("storage", ({ key, newValue, storageArea }) => {
  if (storageArea === localStorage && key === KEY && newValue === null) signOutThisTab();
});
