import { Document, type ErrorCode, isMap, isPair, LineCounter, visit, type YAMLError } from 'yaml';
import { messageOf, type SlipwayError, usageError } from '../engine/errors.ts';
import type { Values } from '../engine/values.ts';
import { KUBE_YAML } from '../engine/yaml.ts';
import { documentsIn } from '../engine/yaml-documents.ts';
import { LIMITS, readUserFile } from './input.ts';
import { noBreakSpaceIn, repeatedKeyIn, unquotedIndicatorIn } from './yaml-lint.ts';

export interface YamlFile {
  data: Values;
  /** Creates an error about the value at `path`, with its line number. */
  errorAt(path: PropertyKey[], problem: string, fix: string): SlipwayError;
}

interface YamlOptions {
  /** Parses every scalar as a string, so that `1.30` is not a number and `no` is not a boolean. */
  asText?: boolean;
  /** With `asText`, a bare `yes`, `On` or `FALSE` as a key's value becomes the text `true` or `false`. */
  switches?: boolean;
  /** Parses as Kubernetes and Helm do: `no` is false, and 0644 is octal. */
  asKubernetes?: boolean;
  /**
   * Keeps scalars such as `012` and `no` as written, as Go does for string fields. The value names the only boolean
   * key.
   */
  spelledBut?: string;
}

type ErrorAtOffset = (offset: number, problem: string, fix: string) => SlipwayError;

/** The parser's messages for these errors quote the text, which may be a secret, or are written for programmers. */
const SAFE_MESSAGES: Partial<Record<ErrorCode, string>> = {
  UNEXPECTED_TOKEN: 'there is unexpected text, or a value that begins with a special character is not quoted',
  TAG_RESOLVE_FAILED: 'a value begins with ! and is not quoted',
  BAD_DQ_ESCAPE: 'a backslash within double quotes is not a valid escape sequence',
};

/** Describes a YAML error without quoting the file. */
export function describeYamlError({ code, message }: YAMLError): string {
  return SAFE_MESSAGES[code] ?? message.replace(/ at line .*/s, '');
}

/**
 * Parses a user's YAML, or throws an error with the line and the cause. `source` is a text such as "config file PATH".
 */
export function parseUserYaml(
  text: string,
  source: string,
  { asText, asKubernetes }: YamlOptions = {},
): { document: Document; errorAtOffset: ErrorAtOffset } {
  const lineCounter = new LineCounter();
  const options = {
    lineCounter,
    merge: true,
    // The parser's own check compares every key with every other.
    uniqueKeys: false,
    ...(asKubernetes ? KUBE_YAML : { schema: asText ? 'failsafe' : 'core' }),
  };
  const [document = new Document(), second] = documentsIn(text, source, options, LIMITS.depth);
  const errorAtOffset: ErrorAtOffset = (offset, problem, fix) =>
    usageError('file-invalid', `The ${source}, line ${lineCounter.linePos(offset).line || 1}: ${problem}`, fix);

  const [syntax] = document.errors;
  const fence = syntax || second ? text.search(/^```/m) : -1;
  if (fence >= 0) throw errorAtOffset(fence, 'this is a Markdown fence, not YAML.', 'Remove the lines of backticks.');
  const space = noBreakSpaceIn(document, text);
  if (space !== undefined) {
    const problem =
      'it has a no-break space, which is common in text copied from a web page. YAML does not treat it as a space.';
    throw errorAtOffset(space, problem, 'Replace the no-break spaces with normal spaces.');
  }
  if (syntax) throw errorAtOffset(syntax.pos[0], `${describeYamlError(syntax)}.`, 'Correct the YAML there.');
  if (second) {
    const problem = 'a second document starts here, and the file may contain only one.';
    throw errorAtOffset(second.range[0], problem, 'Correct the YAML there.');
  }
  const sign = unquotedIndicatorIn(document, text);
  if (sign !== undefined) {
    throw errorAtOffset(
      sign,
      `a value begins with ${text[sign]}, which has a special meaning in YAML.`,
      'Put it in single quotes.',
    );
  }
  const repeated = repeatedKeyIn(document);
  if (repeated !== undefined) throw errorAtOffset(repeated, 'this key is set twice.', 'Remove one of the two.');
  return { document, errorAtOffset };
}

function spellSwitches(document: Document): void {
  visit(document, {
    Scalar(place, node) {
      if (place !== 'value' || node.type !== 'PLAIN') return;
      node.value = String(node.value)
        .replace(/^(true|yes|on)$/i, 'true')
        .replace(/^(false|no|off)$/i, 'false');
    },
  });
}

function keepSpelling(document: Document, switchKey: string): void {
  visit(document, {
    Scalar(_place, node, parents) {
      const parent = parents.at(-1);
      if (!/number|boolean/.test(typeof node.value) || (isPair(parent) && String(parent.key) === switchKey)) return;
      if (String(node.value) !== node.source) node.value = node.source;
    },
  });
}

/** A user's YAML file, which must be a map, within the limits on size and aliases. An empty file is an empty map. */
export function readYamlMap(path: string, what: string, options: YamlOptions = {}): YamlFile {
  const { document, errorAtOffset } = parseUserYaml(readUserFile(path, what), `${what} ${path}`, options);
  const errorAt: YamlFile['errorAt'] = (at, problem, fix) => errorAtOffset(offsetOf(document, at), problem, fix);
  if (options.switches) spellSwitches(document);
  if (options.spelledBut) keepSpelling(document, options.spelledBut);
  let data: unknown;
  try {
    data = document.toJS({ maxAliasCount: LIMITS.aliases }) || {};
  } catch (error) {
    const excessive = /excessive alias/i.test(messageOf(error));
    const problem = excessive ? `it is over the limit of ${LIMITS.aliases} YAML aliases.` : `${messageOf(error)}.`;
    throw errorAtOffset(0, problem, 'Replace the aliases with the values that they refer to.');
  }
  if (typeof data === 'object' && !Array.isArray(data)) return { data: data as Values, errorAt };
  const fix = 'Write it as lines of `key: value`, with a space after each colon.';
  throw errorAt([], 'it is not a map of keys and values.', fix);
}

/** Returns the offset of the key or item, or of its nearest parent if it does not exist. */
function offsetOf(document: Document, path: PropertyKey[]): number {
  const holder = document.getIn(path.slice(0, -1), true);
  const key = isMap(holder) && holder.items.find((pair) => String(pair.key) === String(path.at(-1)))?.key;
  const node = (key || document.getIn(path, true)) as { range?: number[] } | undefined;
  return node?.range?.[0] ?? (path.length > 0 ? offsetOf(document, path.slice(0, -1)) : 0);
}
