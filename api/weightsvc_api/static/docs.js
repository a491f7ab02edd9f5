// The REST reference, from the OpenAPI document.
import { get } from "./api.js";
import { card, html, link, quiet, table } from "./dom.js";

const api = await get("/openapi.json");
const nameOf = (reference) => reference.split("/").at(-1);

// Descriptions mark code with backticks.
const prose = (text = "") => text.split("`").map((piece, at) => (at % 2 ? html("code", {}, piece) : piece));

function typeOf(schema = {}) {
  if (schema.$ref) return link(`#${nameOf(schema.$ref)}`, nameOf(schema.$ref));
  if (schema.anyOf) return schema.anyOf.map((choice, at) => [at > 0 && " or ", typeOf(choice)]);
  if (schema.enum || schema.const) return (schema.enum ?? [schema.const]).join(" | ");
  if (schema.items) return ["list of ", typeOf(schema.items)];
  if (schema.additionalProperties instanceof Object) return ["map of ", typeOf(schema.additionalProperties)];
  return schema.format ?? schema.type ?? "any";
}

function fields(rows) {
  const cells = ({ name, where, schema, description }) => [
    [html("code", {}, name), where && quiet(` ${where}`)],
    [typeOf(schema), schema.default != null && quiet(` = ${JSON.stringify(schema.default)}`)],
    prose(description),
  ];
  return rows.length > 0 && table(["Name", "Type", ""], rows, cells);
}

function operation({ method, path, description, parameters = [], requestBody, responses, "x-role": role }) {
  const contents = (body) =>
    Object.entries(body.content ?? {}).map(([type, { schema }]) => [` ${type}: `, typeOf(schema)]);
  return html(
    "details",
    {},
    html(
      "summary",
      { class: "row" },
      html("span", { class: "name" }, `${method.toUpperCase()} ${path}`),
      quiet(role ?? "no token"),
    ),
    html(
      "div",
      {},
      html("p", {}, prose(description)),
      fields(parameters.map((parameter) => ({ ...parameter, where: `in the ${parameter.in}` }))),
      requestBody && html("p", {}, quiet("Body"), contents(requestBody)),
      Object.entries(responses).map(([status, answer]) =>
        html("p", {}, quiet(`${status}: ${answer.description}`), contents(answer)),
      ),
    ),
  );
}

const operations = Object.entries(api.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, details]) => ({ method, path, ...details })),
);
const schemas = Object.entries(api.components.schemas).map(([name, { description, properties = {} }]) =>
  html(
    "section",
    { id: name },
    html("h2", {}, name),
    html("p", {}, prose(description)),
    fields(
      Object.entries(properties).map(([name, schema]) => ({ name, schema, description: schema.description })),
    ),
  ),
);

document
  .querySelector("main")
  .replaceChildren(
    html("h1", {}, `REST API ${api.info.version}`),
    html(
      "p",
      {},
      prose(
        "Send a token as `Authorization: Bearer TOKEN`. Each route shows the role that it needs. For programs: ",
      ),
      link("openapi.json", "openapi.json"),
    ),
    ...Object.entries(Object.groupBy(operations, ({ tags }) => tags.at(-1))).map(([tag, group]) =>
      card(tag, group.map(operation)),
    ),
    html("h1", {}, "Types"),
    ...schemas,
  );
