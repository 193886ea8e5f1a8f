import type { Values } from '../../engine/values.ts';

export type Path = (string | number)[];

/** Builds an error for the path `at` in the recipe, including its line number. */
export type Complain = (at: Path, problem: string, fix?: string) => Error;

/** `$${{` is the escape for a literal `${{`. */
const PLACEHOLDER = /\$\$\{\{|\$\{\{(.*?)(\}\}|$)/gs;
const INSIDE = /^\s*([\w-]+)\s*(?:\|\s*(text|json)\s*)?$/;

interface Placeholder {
  /** Undefined if it is malformed. */
  input?: string;
  written: string;
  at: Path;
  inKey?: boolean;
}

export function placeholdersIn(template: unknown, at: Path = []): Placeholder[] {
  if (typeof template === 'string') {
    return [...template.matchAll(PLACEHOLDER)]
      .filter(([, inside]) => inside !== undefined)
      .map(([written, inside = '', end]) => ({ written, at, input: end ? INSIDE.exec(inside)?.[1] : undefined }));
  }
  return Object.entries(typeof template === 'object' ? (template ?? {}) : {}).flatMap(([key, inner]) => {
    const here = [...at, Array.isArray(template) ? Number(key) : key];
    return [...placeholdersIn(key, here).map((found) => ({ ...found, inKey: true })), ...placeholdersIn(inner, here)];
  });
}

/**
 * Fills placeholders in parsed data, in one pass, so that no value is ever read as YAML or as a placeholder. A
 * placeholder that is a whole value keeps its input's type, and its key or item is removed if the input is unset.
 */
export function substitute<T>(template: T, values: Values): T {
  if (typeof template === 'string') {
    const [, name, filter] = INSIDE.exec(/^\$\{\{(.*)\}\}$/s.exec(template)?.[1] ?? '') ?? [];
    const isWhole = name && (!filter || valueOfInput(values, name) === undefined);
    return (isWhole ? valueOfInput(values, name) : fillText(template, values)) as T;
  }
  if (Array.isArray(template))
    return template.map((item) => substitute(item, values)).filter((item) => item !== undefined) as T;
  if (typeof template !== 'object' || template === null) return template;
  const entries = Object.entries(template).map(([key, inner]) => [key, substitute(inner, values)]);
  return Object.fromEntries(entries.filter(([, inner]) => inner !== undefined)) as T;
}

/** A URL may begin with an input. Any later input is encoded, so that it stays within its segment or parameter. */
export function fillUrl(template: string, values: Values): string {
  return fillText(template, values, (text, offset) => (offset === 0 ? text : encodeURIComponent(text.toWellFormed())));
}

export function fillText(
  template: string,
  values: Values,
  encode = (text: string, _offset: number): string => text,
): string {
  return template.replace(PLACEHOLDER, (written: string, inside: string | undefined, _end: string, offset: number) => {
    if (inside === undefined) return written.slice(1);
    const [, name = '', filter] = INSIDE.exec(inside) ?? [];
    const value = valueOfInput(values, name);
    return encode(filter === 'json' ? JSON.stringify(value ?? null) : String(value ?? ''), offset);
  });
}

function valueOfInput(values: Values, name: string): unknown {
  return Object.hasOwn(values, name) ? values[name] : undefined;
}
