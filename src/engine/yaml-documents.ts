// The parser takes up to a thousand bytes for each byte of YAML, so its memory use is estimated before it parses.
import * as yaml from 'yaml';
import { LIMITS, memoryCheck } from '../settings/input.ts';
import { type SlipwayError, usageError } from './errors.ts';

/** These are bytes, and each is slightly more than was measured. */
const COST = {
  /** The text, the values that are cut from it, and what a command prints of them. */
  character: 12,
  /** A value or a punctuation mark, or else the error that it causes. */
  node: 700,
  /** Spaces, a line end or a comment. */
  filler: 50,
  /** A line of a long value. */
  line: 300,
  /** The parser joins a value in double quotes letter by letter. */
  quotedCharacter: 36,
};
/** The share of a document's cost that stays once it has become plain values. */
const KEPT = 1 / 6;
const FILLER = /^[ \t]*$|^[\p{Cc}#]/u;

function count(pattern: RegExp, text: string): number {
  let found = 0;
  while (pattern.test(text)) found++;
  return found;
}

function costOf(token: string, isScalar: boolean): number {
  if (!isScalar && FILLER.test(token)) return COST.filler;
  const cost = COST.node + COST.line * count(/\n/g, token);
  if (isScalar || token[0] !== '"') return cost;
  return cost + COST.quotedCharacter * token.length + COST.node * count(/\\[^\\"nt\n]/g, token);
}

function overLimit(source: string, limit: string): SlipwayError {
  const fix = 'Check that this is the file that you meant.';
  return usageError('file-invalid', `The ${source} is over the limit of ${limit}.`, fix);
}

/** The cost with every alias written out, as it is when the values are printed or sent. */
function costInFull(node: unknown, anchors = new Map<string, number>()): number {
  if (yaml.isAlias(node)) return anchors.get(node.source) ?? 0;
  if (yaml.isPair(node)) return costInFull(node.key, anchors) + costInFull(node.value, anchors);
  if (!yaml.isNode(node)) return 0;
  // An alias within its own anchor has no end.
  if (node.anchor) anchors.set(node.anchor, Number.POSITIVE_INFINITY);
  let cost = COST.node;
  if (yaml.isScalar(node)) cost += COST.character * (node.source?.length ?? 0);
  if (yaml.isCollection(node)) for (const item of node.items) cost += costInFull(item, anchors);
  if (node.anchor) anchors.set(node.anchor, cost);
  return cost;
}

/** The composer creates an error for every stray character, and their stack traces would double its memory use. */
function nextOf(documents: Iterator<yaml.Document.Parsed>): yaml.Document.Parsed | undefined {
  const { stackTraceLimit } = Error;
  Error.stackTraceLimit = 0;
  try {
    return documents.next().value;
  } finally {
    Error.stackTraceLimit = stackTraceLimit;
  }
}

type ParserOptions = yaml.ParseOptions & yaml.DocumentOptions & yaml.SchemaOptions;

/**
 * The documents of a text one by one, and an empty one if it has none. Only the caller keeps them, so that many small
 * ones take little memory. It throws before they take more than is free. `source` is "config file PATH".
 */
export function* documentsIn(
  text: string,
  source: string,
  options: ParserOptions,
  maxDepth = Number.POSITIVE_INFINITY,
): Generator<yaml.Document.Parsed> {
  const requireMemory = memoryCheck(source);
  const [parser, composer] = [new yaml.Parser(options.lineCounter?.addNewLine), new yaml.Composer(options)];
  // One letter outside Latin-1 makes every letter take two bytes.
  let kept = COST.character * text.length * (/[\u0100-\uffff]/.test(text) ? 2 : 1);
  // The composer keeps a document in memory until the next one has been parsed.
  let [previous, current] = [0, 0];
  let hasAliases = false;

  function* nodes(): Generator<yaml.CST.Token> {
    let isScalar = false;
    for (const token of new yaml.Lexer().lex(text)) {
      current += costOf(token, isScalar);
      requireMemory(kept + previous + current);
      hasAliases ||= !isScalar && token[0] === '*';
      isScalar = !isScalar && token === yaml.CST.SCALAR;
      for (const node of parser.next(token)) {
        yield node;
        if (node.type === 'document') [kept, previous, current] = [kept + KEPT * previous, current, 0];
      }
      if (parser.stack.length > maxDepth) throw overLimit(source, `${maxDepth} levels of nesting`);
    }
    yield* parser.end();
  }

  options.lineCounter?.addNewLine(0);
  const documents = composer.compose(nodes(), true, text.length);
  for (let document = nextOf(documents); document; document = nextOf(documents)) {
    if (hasAliases && document.errors.length === 0) {
      const inFull = costInFull(document.contents);
      // No host has enough memory for these, so more memory would be the wrong advice.
      const isEndless = inFull > LIMITS.aliases * (COST.node + COST.character) * text.length;
      if (isEndless) throw overLimit(source, `${LIMITS.aliases} YAML aliases`);
      requireMemory(kept + inFull);
      kept += KEPT * inFull;
    }
    yield document;
  }
}
