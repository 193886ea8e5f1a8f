import { dirname, resolve } from 'node:path';
import type { SlipwayError } from '../engine/errors.ts';
import { isMap } from '../engine/values.ts';
import { suggest, unwrap } from '../settings/input.ts';
import { type Parser, path as pathKind } from '../settings/parsers.ts';
import { CORRECT_IT, isBlank, plainName, refusalOf } from '../settings/typed.ts';
import type { YamlFile } from '../settings/yaml-file.ts';

/** One value of a YAML file that was read as text, which knows where it stands and so can say what is wrong with it. */
export class Entry {
  constructor(
    private readonly file: YamlFile & { path: string },
    private readonly value: unknown,
    private readonly at: (string | number)[] = [],
  ) {}

  get isText(): boolean {
    return typeof this.value === 'string';
  }

  get isEmpty(): boolean {
    return isBlank(this.value);
  }

  error(problem: string): SlipwayError {
    const name = this.at.findLast((part) => typeof part === 'string') ?? 'it';
    const subject = typeof this.at.at(-1) === 'number' ? `an entry of ${name}` : name;
    return this.file.errorAt(this.at, `${subject} ${problem}`, CORRECT_IT);
  }

  as<T>(kind: Parser<T>, text = this.value): T | undefined {
    if (this.isEmpty) return undefined;
    if (typeof text !== 'string') throw this.error('takes one plain value.');
    try {
      return kind === pathKind ? (this.pathOf(unwrap(text)) as T) : kind(unwrap(text));
    } catch (error) {
      throw this.error(refusalOf(error, text));
    }
  }

  /** A lone value counts as a list of one. */
  list(): Entry[] {
    if (this.isEmpty) return [];
    if (!Array.isArray(this.value)) return [this];
    return this.value.map((item, index) => new Entry(this.file, item, [...this.at, index]));
  }

  entries(): [string, Entry][] {
    if (this.isEmpty) return [];
    if (!isMap(this.value)) throw this.error('must be lines of `key: value`.');
    return Object.entries(this.value).map(([key, item]) => [key, new Entry(this.file, item, [...this.at, key])]);
  }

  /** The values of a map that may have only these keys, in any case and with any joiner. */
  fields<const Key extends string>(keys: readonly Key[]): Record<Key, Entry> {
    const found = new Map<string, Entry>();
    for (const [written, entry] of this.entries()) {
      const key = keys.find((known) => plainName(known) === plainName(written));
      if (!key) throw entry.error(`is not known here.${suggest(written, keys) || ` The keys are ${keys.join(', ')}.`}`);
      if (found.has(key)) throw entry.error('is given twice.');
      found.set(key, entry);
    }
    const fields = keys.map((key) => [key, found.get(key) ?? new Entry(this.file, undefined, [...this.at, key])]);
    return Object.fromEntries(fields) as Record<Key, Entry>;
  }

  /** From the file's own folder, so that it means the same wherever the command is run. */
  private pathOf(text: string): string {
    return pathKind(text.startsWith('~') ? text : resolve(dirname(this.file.path), text));
  }
}
