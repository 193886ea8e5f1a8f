import { readValuesFile } from '../../addons/users-values.ts';
import type { Values } from '../../engine/values.ts';
import type { Chart } from '../../kube/helm/release.ts';
import { InvalidValue, matching, oneOf, type Parser, path } from '../../settings/parsers.ts';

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

/** One of Kubernetes' own words, in whatever case it was typed. */
export function word<const T extends string>(...choices: T[]): Parser<T> {
  const plain = oneOf(choices.map((choice) => choice.toLowerCase()));
  return (value) => choices.find((choice) => choice.toLowerCase() === plain(value)) as T;
}
