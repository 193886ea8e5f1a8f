import { usageError } from '../../engine/errors.ts';
import { secret } from '../../engine/redact.ts';
import { isMap, type Values } from '../../engine/values.ts';
import type { Kube } from '../../kube/client.ts';
import { readUserFile, suggest, unwrap } from '../../settings/input.ts';
import type { Environment } from '../../settings/overrides.ts';
import { path } from '../../settings/parsers.ts';
import { CORRECT_IT, type Complaint, parseTyped, plainName, textsOf } from '../../settings/setting.ts';
import type { Settings } from '../../settings/table.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import type { App, Purpose } from './app.ts';
import { badInput, type Input, inputName, variablesOf, withDefaults } from './inputs.ts';

/** The input that a name means. For a secret one, `NAME-file` means a file that holds it. */
interface Slot {
  app: App;
  key: string;
  input: Input;
  inFile: boolean;
}

/** What the user said for each app: --set, then variables, then --values files. Null means "forget it". */
export function readInputs(
  apps: App[],
  settings: Pick<Settings, 'set' | 'values'>,
  environment: Environment,
): Map<App, Values> {
  const given = new Map(apps.map((app): [App, Values] => [app, {}]));
  const put = ({ app, key }: Pick<Slot, 'app' | 'key'>, value: unknown): void => {
    given.set(app, { ...given.get(app), [key]: value });
  };
  for (const file of settings.values) fromFile(apps, file, put);
  for (const app of apps) {
    for (const [key, input] of Object.entries(app.inputs)) {
      const name = variablesOf(app.name, key, input).find((each) => unwrap(environment[each] ?? '') !== '');
      if (name) put({ app, key }, parseTyped(input, [environment[name] ?? ''], complaintAbout(name)));
    }
  }
  fromFlags(apps, settings.set, put);
  return given;
}

/** Copies the vendors' own variables to Slipway's names for them, which are carried through sudo. */
export function carryVariables(apps: App[], environment: Environment): void {
  for (const { name, inputs } of apps) {
    for (const [key, input] of Object.entries(inputs)) {
      const names = variablesOf(name, key, input);
      const value = names.map((each) => environment[each]).find((text) => unwrap(text ?? '') !== '');
      if (value) environment[names[0]] = value;
    }
  }
}

export function complaintAbout(source: string): Complaint {
  return (problem) => badInput(`${source} ${problem}`);
}

function fromFlags(apps: App[], flags: string[], put: (slot: Slot, value: unknown) => void): void {
  const lists = new Map<string, string[]>();
  for (const flag of flags) {
    const [, name, text] = /^([^=]+?)\s*=(.*)$/s.exec(flag) ?? [];
    if (name === undefined || text === undefined) throw badInput('--set takes NAME=VALUE.');
    const complain = complaintAbout(`--set ${name}`);
    const slot = slotOf(apps, name, complain);
    if (unwrap(text) === '') {
      put(slot, null);
      continue;
    }
    if (slot.input.secret && !slot.inFile) {
      secret(unwrap(text));
      throw badInput(
        `${name} is secret, and other users can read command lines.`,
        `Set ${variablesOf(slot.app.name, slot.key, slot.input)[0]}, or give --set ${name}-file=PATH.`,
      );
    }
    const id = `${slot.app.name}.${slot.key}`;
    const texts = [...(slot.input.repeats ? (lists.get(id) ?? []) : []), text];
    lists.set(id, texts);
    put(slot, parseSlot(slot, texts, complain));
  }
}

function fromFile(apps: App[], file: string, put: (slot: Slot, value: unknown) => void): void {
  const { data, errorAt } = readYamlMap(file, 'values file', { asText: true });
  const entries = Object.entries(data).flatMap(([name, raw]): [string[], unknown][] =>
    isMap(raw) && apps.some((app) => plainName(app.name) === plainName(name))
      ? Object.entries(raw).map(([inner, value]) => [[name, inner], value])
      : [[[name], raw]],
  );
  const seen = new Set<string>();
  for (const [at, raw] of entries) {
    const complain: Complaint = (problem) => errorAt(at, `${at.join('.')} ${problem}`, CORRECT_IT);
    const slot = slotOf(apps, at.join('.'), complain);
    const id = `${slot.app.name}.${slot.key}`;
    if (seen.has(id)) throw complain('is given twice.');
    seen.add(id);
    const texts = textsOf(raw, slot.input, complain);
    if (texts) put(slot, parseSlot(slot, texts, complain));
  }
}

function parseSlot({ key, input, inFile }: Slot, texts: string[], complain: Complaint): unknown {
  if (!inFile) return parseTyped(input, texts, complain);
  const file = path(unwrap(texts[0] ?? ''));
  return parseTyped(input, [readUserFile(file, `${inputName(key)} file`)], complaintAbout(`The text in ${file}`));
}

function slotOf(apps: App[], written: string, complain: Complaint): Slot {
  const [first = '', ...rest] = written.split('.');
  const owner = rest.length > 0 ? apps.find((app) => plainName(app.name) === plainName(first)) : undefined;
  const name = owner ? rest.join('.') : written;
  const candidates = owner ? [owner] : apps;
  const slots = candidates.flatMap((app) => {
    const all = Object.entries(app.inputs);
    const exact = all.find(([key]) => plainName(key) === plainName(name));
    const found = exact ?? all.find(([key, input]) => input.secret && `${plainName(key)}file` === plainName(name));
    return found ? [{ app, key: found[0], input: found[1], inFile: !exact }] : [];
  });
  if (slots.length > 1) {
    throw complain(`is an input of several apps: write ${slots.map(({ app }) => `${app.name}.${name}`).join(' or ')}.`);
  }
  if (slots[0]) return slots[0];
  if (apps.length === 0) throw complain('is for an app, but no --app was given.');
  const known = candidates.flatMap((app) => Object.keys(app.inputs).map(inputName));
  throw complain(`is not an input of ${candidates.map((app) => app.name).join(' or ')}.${suggest(name, known)}`);
}

export interface Origins {
  given: Values;
  remembered?: Values;
  /** Left out while there is no cluster. */
  kube?: Kube;
  /** Left out where there is nobody to ask. */
  ask?(question: string, input: Input): Promise<string>;
}

/** What was given, then what is remembered, then what the cluster shows, then what the user answers. No defaults. */
export async function chooseValues(app: App, origins: Origins, purpose: Purpose = 'install'): Promise<Values> {
  const { given, remembered = {}, kube, ask } = origins;
  const isSet = ([key, value]: [string, unknown]): boolean => Object.hasOwn(app.inputs, key) && value != null;
  const stated = Object.fromEntries(Object.entries({ ...remembered, ...given }).filter(isSet));
  const detected = (kube && (await app.detect?.(withDefaults(app.inputs, stated), kube))) ?? {};
  const chosen = { ...Object.fromEntries(Object.entries(detected).filter(isSet)), ...stated };

  for (let missing = missingFrom(app, chosen, purpose); missing[0]; missing = missingFrom(app, chosen, purpose)) {
    if (!ask) throw missingInputs(app, missing);
    const [key, input] = missing[0];
    const answer = await ask(`${input.help} (${app.name}: ${inputName(key)})`, input);
    chosen[key] = parseTyped(input, [answer], complaintAbout(inputName(key)));
  }
  app.validate?.(withDefaults(app.inputs, chosen), remembered);
  return chosen;
}

function missingFrom(app: App, chosen: Values, purpose: Purpose): [string, Input][] {
  const also = app.requires?.(withDefaults(app.inputs, chosen), purpose) ?? [];
  return Object.entries(app.inputs).filter(
    ([key, input]) => (input.required || also.includes(key)) && (chosen[key] ?? input.default) === undefined,
  );
}

function missingInputs(app: App, missing: [string, Input][]): Error {
  const ways = missing.map(([key, input]) =>
    input.secret
      ? `${variablesOf(app.name, key, input)[0]} or --set ${inputName(key)}-file=PATH`
      : `--set ${inputName(key)}=VALUE`,
  );
  return usageError(
    'input-missing',
    `${app.name} needs ${missing.map(([key]) => inputName(key)).join(', ')}.`,
    `Give ${ways.join('; ')}. \`slipway app list ${app.recipe ?? app.name}\` describes every input.`,
  );
}
