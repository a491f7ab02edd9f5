// The API reference. Swagger UI holds the token and the answers in memory, so only a new page is rid of them.
import { onSignOut } from "./token.js";

const clear = () => document.body.replaceChildren();

function startAgain() {
  clear();
  location.reload();
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#reference",
  // It would otherwise send the document to a validator elsewhere.
  validatorUrl: null,
  deepLinking: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  // The browser would otherwise keep values and files on its disk.
  requestInterceptor: (request) => Object.assign(request, { cache: "no-store" }),
  // Its own "Logout" leaves the last request on the screen, with the token in it.
  plugins: [() => ({ statePlugins: { auth: { wrapActions: { logout: () => startAgain } } } })],
});

onSignOut(startAgain);
// The browser may keep the page whole, for Back.
addEventListener("pagehide", clear);
addEventListener("pageshow", ({ persisted }) => persisted && startAgain());
// The token is typed into a plain text field, whose entries the browser would offer again.
addEventListener("focusin", ({ target }) => target.matches("input") && (target.autocomplete = "off"));
