const LONGEST = 64 * 1024;
const WORD = String.raw`[A-Za-z/](?:[\w+/=.:@-]*[\w+/=.@-])?`;
const LINE = new RegExp(String.raw`^(?: {0,12}(?:- )?[A-Za-z][\w-]*:(?: (?:${WORD}|\{\}|\[\]))?)?$`);
/** The words that YAML 1.1 reads as a boolean or a number, and YAML 1.2 as text. */
const AMBIGUOUS = /(?:^| )(?:y|n|yes|no|on|off|e[-+]?\d+)(?::|$)/im;

/**
 * Reads block maps and lists of bare words, such as a generated kubeconfig, with Bun's parser. That saves the
 * milliseconds which the library takes to warm up. Returns undefined for any other text, which the library must read.
 */
export function readSimpleYaml(text: string): unknown {
  if (text.length > LONGEST || AMBIGUOUS.test(text) || !text.split('\n').every((line) => LINE.test(line)))
    return undefined;
  try {
    return Bun.YAML.parse(text);
  } catch {
    return undefined;
  }
}
