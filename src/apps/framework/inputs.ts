import { readValuesFile } from '../../addons/users-values.ts';
import { usageError } from '../../engine/errors.ts';
import type { Values } from '../../engine/values.ts';
import type { Chart } from '../../kube/helm/release.ts';
import { InvalidValue, matching, oneOf, type Parser, path } from '../../settings/parsers.ts';
import { CORRECT_IT, defaultOf, type Setting } from '../../settings/setting.ts';

/** A secret input is stored only in a Secret. An input's `variables` are read after SLIPWAY_APP_INPUT. */
export interface Input extends Setting {
  required?: true;
  /**
   * Passed like any other input, but stored in the Secret and not shown. An example is the content of a values file.
   */
  confidential?: true;
}

export type Inputs = Record<string, Input>;

/** An input's name as users write it. */
export function inputName(key: string): string {
  return key.replace(/([a-z0-9])([A-Z])/g, '$1-$2').toLowerCase();
}

export function inputVariables(app: string, key: string, input: Input): [own: string, ...others: string[]] {
  return [`SLIPWAY_${app}_${inputName(key)}`.toUpperCase().replaceAll('-', '_'), ...(input.variables ?? [])];
}

export const isHidden = (input: Input | undefined): boolean => !input || !!input.secret || !!input.confidential;

export const BAD_INPUT = 'bad-input';

export const badInput = (message: string, fix = CORRECT_IT): Error => usageError(BAD_INPUT, message, fix);

export function withDefaults(inputs: Inputs, values: Values): Values {
  return Object.fromEntries(Object.entries(inputs).map(([key, input]) => [key, values[key] ?? defaultOf(input)]));
}

/** The values that may be shown, under the names that users write. */
export function shownValues(inputs: Inputs, values: Values): Values {
  const shown = Object.entries(values).filter(([key, value]) => !isHidden(inputs[key]) && `${value ?? ''}` !== '');
  return Object.fromEntries(shown.map(([key, value]) => [inputName(key), value]));
}

/** Text of any number of lines, such as a key in PEM form. */
export const lines: Parser<string> = (value) => value.replaceAll('\r\n', '\n');

/** The path of a YAML file, whose content becomes the value, so that a rerun needs no file. */
export const yamlFile: Parser<Values> = (value) => readValuesFile(path(value));

export const gitRef: Parser<string> = matching(/^(?!.*\.\.)\w[\w.+/-]*$/, 'a branch, a tag or a commit');

/** An address without credentials, or a path on this machine. */
export const location: Parser<string> = (value) => {
  if (!value.includes('://')) return path(value);
  const parsed = /\s/.test(value) ? null : URL.parse(value);
  if (!parsed || !['https:', 'http:', 'oci:'].includes(parsed.protocol) || parsed.username || parsed.password) {
    throw new InvalidValue('must be a path, or an address with no user name or password');
  }
  return parsed.href.replace(/\/+$/, '');
};

export const chartLocation: Parser<string> = (value) => {
  if (!/^((oci|https?):\/\/[^/]+\/.*\w|(?!.*:\/\/).+)/i.test(value))
    throw new InvalidValue("must end in the chart's name");
  return location(value);
};

/** The chart at `oci://HOST/PATH/NAME[:VERSION]`, `https://REPOSITORY/NAME` or a path. */
export function chartAt(where: string, version?: string): Chart {
  const [, repository, name = where, tag] = /^(\w+:\/\/.+)\/([^/:]+)(?::(.+))?$/.exec(where) ?? [];
  return { repository, name, version: version ?? tag };
}

/** Accepts one of Kubernetes' enum values in any letter case, and returns its exact spelling. */
export function word<const T extends string>(...choices: T[]): Parser<T> {
  const plain = oneOf(choices.map((choice) => choice.toLowerCase()));
  return (value) => choices.find((choice) => choice.toLowerCase() === plain(value)) as T;
}
