// Each view has a URL: #/MODEL[?history], or #/MODEL/VERSION, then /variables/NAME or /diff?against=MODEL:VERSION.
import { forgetAnswers, url } from "./api.js";
import { diffView } from "./diff.js";
import { card, html, link, problem } from "./dom.js";
import { enter, forgetViews, recall, remember } from "./memory.js";
import { historyView, versionsView } from "./model.js";
import { modelsView } from "./models.js";
import { onSignOut, signOut, token } from "./token.js";
import { variableView } from "./variable.js";
import { versionView } from "./version.js";

const main = document.querySelector("main");
const signOutButton = document.querySelector("#sign-out");
let newest = 0;

function currentPlace() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [model, selector, view, ...name] = path.split("/").map(decodeURIComponent);
  return { model, selector, view, name: name.join("/"), query: new URLSearchParams(query) };
}

function viewOf({ model, selector, view, query }) {
  if (!model) return modelsView;
  if (!selector) return query.has("history") ? historyView : versionsView;
  return view === "variables" ? variableView : view === "diff" ? diffView : versionView;
}

function showTrail({ model, selector }) {
  const trail = [link("#/", "Models")];
  if (model) trail.push(link(url`#/${model}`, model));
  if (selector) trail.push(link(url`#/${model}/${selector}`, selector));
  document.querySelector("#trail").replaceChildren(...trail);
}

async function render() {
  const turn = ++newest;
  main.setAttribute("aria-busy", "true");
  enter();
  // A slow answer must not replace a view that was asked for later.
  const isWanted = () => turn === newest;
  try {
    const place = currentPlace();
    showTrail(place);
    const content = await viewOf(place)(place);
    if (isWanted()) show(content);
  } catch (error) {
    if (!isWanted()) return;
    if (error.status === 401) askForToken(token.get() && problem(error));
    else show([html("h1", {}, "That cannot be shown"), card(null, problem(error), retryButton(error))]);
  }
}

// Only where asking again can help: the server was out of reach, busy or at fault.
function retryButton({ status }) {
  const mayPass = status === 0 || status === 408 || status >= 500;
  return mayPass && html("button", { onclick: render }, "Try again");
}

function show(content) {
  main.replaceChildren(...content.filter(Boolean));
  const heading = main.querySelector("h1");
  heading.tabIndex = -1;
  // The keyboard goes on from the new view.
  (main.querySelector("input[type=password]") ?? heading).focus({ preventScroll: true });
  scrollTo(0, recall("scroll") ?? 0);
  main.setAttribute("aria-busy", "false");
  document.title = `${heading.firstChild.textContent} · weightsvc`;
  signOutButton.hidden = !token.get();
}

function askForToken(refusal) {
  token.forget();
  showTrail({});
  const input = html("input", {
    type: "password",
    required: "",
    pattern: "[ -~]+",
    autocomplete: "off",
    "aria-label": "Token",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    render();
  };
  const advice = html(
    "p",
    { class: "quiet" },
    "An admin makes one with ",
    html("code", {}, "weightsvc token create"),
    ". It is kept in this tab only.",
  );
  show([
    html("h1", {}, "This server needs a token"),
    card(null, refusal, html("form", { onsubmit }, input, html("button", {}, "Continue")), advice),
  ]);
}

// Takes all data off the screen, and keeps what is still on its way from being drawn.
function clear() {
  newest++;
  forgetAnswers();
  main.setAttribute("aria-busy", "true");
  main.replaceChildren();
  showTrail({});
  document.title = "weightsvc";
}

signOutButton.addEventListener("click", signOut);
onSignOut(() => {
  clear();
  // The address names a model too.
  history.replaceState(null, "", "#/");
  forgetViews();
  askForToken();
});
const noteScroll = () => main.getAttribute("aria-busy") === "false" && remember("scroll", scrollY);
// A click may leave the view before the event of its last scroll has come.
for (const event of ["scroll", "click"]) addEventListener(event, noteScroll, { capture: true });
addEventListener("popstate", render);
// A page that the browser has kept whole must ask the server again, and show nothing until then.
addEventListener("pagehide", clear);
addEventListener("pageshow", render);
