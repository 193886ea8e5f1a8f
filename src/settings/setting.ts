import type { Parser } from './parsers.ts';

export interface Setting<T = unknown> {
  help: string;
  parser: Parser<T>;
  /** The placeholder of its flag's value. Without one the flag is a switch, and `--no-…` turns it off. */
  value?: string;
  /** Its flag, where that is not its own name in kebab case; false for none. */
  flag?: string | false;
  short?: string;
  /** The first of these that is set and not empty counts. */
  variables?: readonly string[];
  /** Read after those, and passed over when their value does not fit, since other software sets them too. */
  sharedVariables?: readonly string[];
  default?: T;
  /** What happens when it is not given, for settings with no fixed default. */
  otherwise?: string;
  /** It may be given many times, and its value is a list. `commas` also splits each value. */
  repeats?: true | 'commas';
  /** Never shown or stored. Its flag and its config key name a file that holds it. */
  secret?: true;
  /** Later runs reuse it: those on this host, or those from any machine on this cluster. */
  remember?: 'host' | 'cluster';
}

type ValueOf<S extends Setting> = S extends { repeats: unknown }
  ? ReturnType<S['parser']>[]
  : S extends { default: unknown }
    ? ReturnType<S['parser']>
    : ReturnType<S['parser']> | undefined;

export type ValuesOf<Table extends Record<string, Setting>> = { [Key in keyof Table]: ValueOf<Table[Key]> };

/** A setting's flag without the dashes, which is also its key in a config file. */
export function nameOf(key: string, setting: Setting): string {
  return setting.flag || key.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
}
