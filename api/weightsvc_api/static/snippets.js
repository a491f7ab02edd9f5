// The curl and Python lines that fetch what is on screen.
import { server, token } from "./api.js";
import { card, html, quiet } from "./dom.js";

// JSON's strings are Python's too.
export const quoted = JSON.stringify;
export const refOf = (model, number) => quoted(`${server}/${model}:${number}`);

const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function snippets(path, python, outputFile) {
  const authorization = token.get() ? ' -H "Authorization: Bearer $WEIGHTSVC_TOKEN"' : "";
  const curl = `curl --fail${authorization} ${forShell(server + path)}${outputFile ? ` -o ${outputFile}` : ""}`;
  const note = `Python sends WEIGHTSVC_TOKEN if WEIGHTSVC_REGISTRY is ${server}.`;
  return card(
    "Fetch this",
    line("curl", curl),
    line("Python", python),
    token.get() && html("p", {}, quiet(note)),
  );
}

function line(language, code) {
  const text = html("pre", { "data-language": language }, code);
  const copy = () => {
    getSelection().selectAllChildren(text);
    // The clipboard is there only under HTTPS and on loopback. Elsewhere the text is at least selected.
    navigator.clipboard?.writeText(code);
  };
  return html("div", { class: "snippet" }, quiet(language), text, html("button", { onclick: copy }, "Copy"));
}
