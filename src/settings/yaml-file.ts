import { type Document, isMap, LineCounter, parseDocument } from 'yaml';
import { messageOf, type SlipwayError, usageError } from '../engine/errors.ts';
import { LIMITS, readUserFile } from './input.ts';

export interface YamlFile {
  data: unknown;
  /** An error about the value at `path`, which gives the line. */
  errorAt(path: PropertyKey[], problem: string, fix: string): SlipwayError;
}

export interface YamlOptions {
  /** Leave every scalar as it was typed, so that `1.30` stays a version and `no` a word. */
  asText?: boolean;
}

/** A user's YAML file, within the limits on size and aliases. */
export function readYamlFile(path: string, what: string, { asText }: YamlOptions = {}): YamlFile {
  const lineCounter = new LineCounter();
  const document = parseDocument(readUserFile(path, what), {
    lineCounter,
    merge: true,
    // The pretty form quotes the line, which may hold a secret.
    prettyErrors: false,
    schema: asText ? 'failsafe' : 'core',
  });
  const errorAtOffset = (offset: number, problem: string, fix: string): SlipwayError =>
    usageError('file-invalid', `The ${what} ${path}, line ${lineCounter.linePos(offset).line || 1}: ${problem}`, fix);

  const [syntax] = document.errors;
  if (syntax) throw errorAtOffset(syntax.pos[0], `${syntax.message}.`, 'Correct the YAML there.');
  try {
    return {
      data: document.toJS({ maxAliasCount: LIMITS.aliases }),
      errorAt: (at, problem, fix) => errorAtOffset(offsetOf(document, at), problem, fix),
    };
  } catch (error) {
    const excessive = /excessive alias/i.test(messageOf(error));
    const problem = excessive ? `it is over the limit of ${LIMITS.aliases} YAML aliases.` : `${messageOf(error)}.`;
    throw errorAtOffset(0, problem, 'Write the repeated parts out.');
  }
}

/** A user's YAML file that must be a map. An empty file is an empty map. */
export function readYamlMap(
  path: string,
  what: string,
  options?: YamlOptions,
): YamlFile & { data: Record<string, unknown> } {
  const file = readYamlFile(path, what, options);
  const data = file.data || {};
  if (typeof data !== 'object' || Array.isArray(data)) {
    throw file.errorAt([], 'it is not a map of keys and values.', 'Write it as lines of `key: value`.');
  }
  return { ...file, data: data as Record<string, unknown> };
}

/** Where the key or item is, or the nearest thing that holds it. */
function offsetOf(document: Document, path: PropertyKey[]): number {
  const holder = document.getIn(path.slice(0, -1), true);
  const key = isMap(holder) && holder.items.find((pair) => String(pair.key) === String(path.at(-1)))?.key;
  const node = (key || document.getIn(path, true)) as { range?: number[] } | undefined;
  return node?.range?.[0] ?? (path.length > 0 ? offsetOf(document, path.slice(0, -1)) : 0);
}
