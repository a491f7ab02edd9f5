// The curl and Python lines that fetch what is on screen. Each runs as it is pasted.
import { server } from "./api.js";
import { card, html, note, quiet } from "./dom.js";
import { token } from "./token.js";

// Odd spaces and invisible characters. They look like others, and a browser copies a no-break space as a plain one.
const UNSEEN = /(?! )(?=[\0-\uffff])[\p{Z}\p{Cc}\p{Cf}]/gu;
const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

// JSON's strings are Python's too.
export const quoted = (text) => JSON.stringify(text).replace(UNSEEN, escaped);
export const opened = (ref) => `registry.open(${quoted(ref)})`;

const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// `python` is a statement that may use `registry`.
export function snippets(path, python, outputFile) {
  const authorization = token.get() ? ' -H "Authorization: Bearer $WEIGHTSVC_TOKEN"' : "";
  const curl = `curl --fail${authorization} ${forShell(server + path)}${outputFile ? ` -o ${outputFile}` : ""}`;
  const start = token.get()
    ? `import os, weightsvc\nregistry = weightsvc.connect(${quoted(server)}, token=os.environ["WEIGHTSVC_TOKEN"])`
    : `import weightsvc\nregistry = weightsvc.connect(${quoted(server)})`;
  return card(
    "Fetch this",
    line("curl", curl),
    line("Python", `${start}\n${python}`),
    token.get() && note("Both take your token from the environment variable WEIGHTSVC_TOKEN."),
  );
}

// `code` is the server's Python lines that load a version through the Hub's protocol.
export function hubSnippets(code) {
  // A client that was imported before the variables were set would ask huggingface.co, so the shell sets them.
  const secret = token.get() ? ' HF_TOKEN="$WEIGHTSVC_TOKEN"' : "";
  return card(
    "Load it with Hugging Face's libraries",
    line("Shell", `export HF_ENDPOINT=${forShell(`${server}/hub`)}${secret}`),
    line("Python", code),
    note(
      "You do not need weightsvc for this. Run the shell's line before you start Python.",
      token.get() && " It takes your token from the environment variable WEIGHTSVC_TOKEN.",
      code.includes("(base_model,") &&
        " This is an adapter, so load the model that it adapts as base_model first.",
    ),
  );
}

function line(language, code) {
  const text = html("pre", { "data-language": language }, code);
  const onclick = ({ target }) => {
    getSelection().selectAllChildren(text);
    // navigator.clipboard exists only under HTTPS and on loopback.
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  };
  const button = html("button", { onclick, "aria-live": "polite" }, "Copy");
  return html("div", { class: "snippet" }, quiet(language), text, button);
}
