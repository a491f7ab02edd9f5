// Each view has a URL: #/MODEL/VERSION, then /variables/NAME or /diff?against=MODEL:VERSION.
import { token, url } from "./api.js";
import { card, html, link } from "./dom.js";
import { modelsView, versionsView } from "./lists.js";
import { diffView, variableView, versionView } from "./version.js";

const main = document.querySelector("main");
const signOut = document.querySelector("#sign-out");
let newest = 0;

function currentPlace() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [model, selector, view, ...name] = path.split("/").map(decodeURIComponent);
  return { model, selector, view, name: name.join("/"), query: new URLSearchParams(query) };
}

function viewOf({ model, selector, view }) {
  if (!selector) return model ? versionsView : modelsView;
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
  let content;
  try {
    const place = currentPlace();
    showTrail(place);
    content = await viewOf(place)(place);
  } catch (error) {
    const problem = html("p", { class: "alarm", role: "alert" }, error.message);
    content =
      error.status === 401
        ? askForToken(token.get() && problem)
        : [html("h1", {}, "That cannot be shown"), card(null, problem)];
  }
  // A slow answer must not replace a view that was asked for later.
  if (turn !== newest) return;
  main.replaceChildren(...content.filter(Boolean));
  main.setAttribute("aria-busy", "false");
  main.querySelector("input[type=password]")?.focus();
  document.title = `${main.querySelector("h1").firstChild.textContent} · weightsvc`;
  signOut.hidden = !token.get();
}

function askForToken(refusal) {
  token.forget();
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
  return [
    html("h1", {}, "This server needs a token"),
    card(null, refusal, html("form", { onsubmit }, input, html("button", {}, "Continue")), advice),
  ];
}

signOut.addEventListener("click", () => {
  token.forget();
  render();
});
addEventListener("hashchange", () => render().then(() => scrollTo(0, 0)));
render();
