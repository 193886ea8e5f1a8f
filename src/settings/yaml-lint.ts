// Finds mistakes in a user's YAML that the parser accepts or explains badly. Each function returns the offset of the
// first one.
import { type Document, isAlias, isScalar, visit } from 'yaml';

/**
 * Finds an unquoted password such as `!abc`, `*abc` or `&abc`, which YAML would read as a tag, an alias or an anchor.
 */
export function unquotedIndicatorIn(document: Document, text: string): number | undefined {
  const tags = document.warnings.filter(({ code }) => code === 'TAG_RESOLVE_FAILED').map(({ pos }) => pos);
  // Standard tags are also unresolved with `asText`, and the timestamp tag is unresolved with `asKubernetes`.
  let offset = tags.find((range) => !/^!!(int|float|bool|null|timestamp)$/.test(text.slice(...range)))?.[0];
  const anchors = new Set<string | undefined>();
  const unusedOnNothing = new Map<string, number>();
  visit(document, {
    Node(_, node) {
      if (isAlias(node)) {
        if (!anchors.has(node.source)) offset ??= node.range?.[0];
        unusedOnNothing.delete(node.source);
        return;
      }
      anchors.add(node.anchor);
      if (node.anchor && isScalar(node) && node.type === 'PLAIN' && !node.source)
        unusedOnNothing.set(node.anchor, text.lastIndexOf(`&${node.anchor}`, node.range?.[0]));
    },
  });
  return offset ?? [...unusedOnNothing.values()][0];
}

export function repeatedKeyIn(document: Document): number | undefined {
  let offset: number | undefined;
  visit(document, {
    Map(_, { items }) {
      const seen = new Set<unknown>();
      for (const key of items.map((pair) => pair.key).filter(isScalar)) {
        // In YAML 1.1 `y` and `on` are both true, but users mean them as different keys.
        const name = typeof key.value === 'boolean' ? key.source : key.value;
        if (seen.has(name)) offset ??= key.range?.[0];
        seen.add(name);
      }
    },
  });
  return offset;
}

/** A no-break space in indentation, or after a colon or a dash, would silently become part of a key or a value. */
export function noBreakSpaceIn(document: Document, text: string): number | undefined {
  let offset: number | undefined;
  visit(document, {
    Scalar(_, { type, range }) {
      const at = type === 'PLAIN' && range ? text.slice(range[0], range[1]).search(/(?<=^[ -]*|:)\u00a0/m) : -1;
      if (range && at >= 0) offset ??= range[0] + at;
    },
  });
  return offset;
}
