// What a form needs to know of a JSON Schema.

import { isObject } from "./json.js";

const EARLIEST = { date: "0001-01-01", "date-time": "0001-01-01T00:00:00Z", time: "00:00:00Z" };

/** A property with its reference followed and `null` set apart, as `nullable`. `choices` are its values, if it lists them. */
export function resolved(declared, root) {
  const follow = (schema) => {
    const plain = { ...(schema?.allOf?.length === 1 && schema.allOf[0]), ...schema };
    const [, section, name] = /^#\/(\$defs|definitions)\/(.+)/.exec(plain.$ref) ?? [];
    return { ...root[section]?.[name], ...plain };
  };
  const choicesOf = (schema) => schema.enum ?? ("const" in schema ? [schema.const] : undefined);
  const outer = follow(declared);
  const branches = (outer.anyOf ?? outer.oneOf ?? []).map(follow);
  const kinds = branches.filter((kind) => kind.type !== "null");
  const property = { ...(kinds.length === 1 && kinds[0]), ...outer };
  const types = [property.type].flat().filter((type) => type !== "null");
  const choices = choicesOf(property) ?? (kinds.length > 1 && kinds.every(choicesOf) ? kinds.flatMap(choicesOf) : undefined);
  return {
    ...property,
    type: types.length === 1 ? types[0] : property.properties && "object",
    choices: choices?.filter((choice) => choice !== null),
    nullable: kinds.length < branches.length || [property.type].flat().includes("null") || Boolean(choices?.includes(null)),
  };
}

export const hasFields = (property) => isObject(property?.properties) && Object.keys(property.properties).length > 0;

/** The emptiest value of a property's type. */
export function emptyValue(property) {
  const { nullable, choices, type, format, minimum, exclusiveMinimum } = property;
  if (nullable) return null;
  if (choices) return choices[0];
  if (type === "integer" || type === "number") return Math.max(0, minimum ?? 0, (exclusiveMinimum ?? -1) + 1);
  return { string: EARLIEST[format] ?? "", boolean: false, array: [], object: {} }[type] ?? null;
}

/** The problems in an error of the server, which writes them as "path.to.field: message; …". */
export function problemsIn(text) {
  return text.split("; ").flatMap((piece) =>
    [...piece.matchAll(/(?:^|: )([^\s:]+)(?=: (.*))/gs)].map(([, path, message]) => ({ path, message: message.replace(/^Value error, /, "") })),
  );
}
