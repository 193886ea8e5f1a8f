// Parses command lines as Cobra does.
import { parseArgs } from 'node:util';

/** `spec` lists flags as `name` or `name/n`, ending in ? for a switch and * for one that repeats. */
export function parseOptions(args, spec) {
  const options = {};
  const switches = new Set();
  for (const word of spec.match(/\S+/g) ?? []) {
    const [, name, short, kind] = word.match(/^([\w-]+)(?:\/(\w))?([?*]?)$/);
    options[name] = { type: kind === '?' ? 'boolean' : 'string', multiple: kind === '*', ...(short && { short }) };
    if (kind === '?') switches.add(name);
  }
  const { values, positionals, tokens } = parseArgs({ args, options, strict: false, tokens: true });
  for (const { kind, name, rawName, value } of tokens) {
    if (kind !== 'option') continue;
    if (!options[name]) throw new Error(`unknown flag: ${rawName}`);
    if (switches.has(name)) values[name] = !/^(0|f|false)$/i.test(value);
    else if (value === undefined) throw new Error(`flag needs an argument: ${rawName}`);
  }
  return { flags: values, operands: positionals };
}
