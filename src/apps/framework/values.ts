import type { Prompts } from '../../engine/caller.ts';
import { usageError } from '../../engine/errors.ts';
import { secret } from '../../engine/redact.ts';
import { isMap, type Values } from '../../engine/values.ts';
import { withhold } from '../../host/environment.ts';
import type { Kube } from '../../kube/client.ts';
import { suggest, unwrap } from '../../settings/input.ts';
import { type Environment, isSetIn, readKeys, readVariables, readWritten, type Slot } from '../../settings/read.ts';
import { type Complaint, complaintAbout, parseTyped, plainName } from '../../settings/setting.ts';
import type { Settings } from '../../settings/table.ts';
import { readYamlMap } from '../../settings/yaml-file.ts';
import type { App, Purpose } from './app.ts';
import { BAD_INPUT, badInput, type Input, inputName, inputVariables, withDefaults } from './inputs.ts';

/** An app that the user named, with the inputs passed for it in this run. A null value unsets a stored input. */
export interface AppRequest {
  app: App;
  given: Values;
  /** The keys of the inputs whose values came from environment variables. */
  fromEnvironment: string[];
}

/** The order of precedence is --set, then environment variables, then --values files. */
export function readInputs(
  apps: App[],
  settings: Pick<Settings, 'set' | 'values'>,
  environment: Environment,
): AppRequest[] {
  const inFiles: Values = Object.assign({}, ...settings.values.map((file) => fromFile(apps, file)));
  const inFlags = fromFlags(apps, settings.set);
  return apps.map((app) => {
    const request: AppRequest = { app, given: {}, fromEnvironment: [] };
    for (const [key, input] of Object.entries(app.inputs)) {
      const slot = slotOf(app, key, input);
      if (input.secret) withhold(inputVariables(app.name, key, input));
      const inVariable = readVariables(slot, environment);
      const value = slot.id in inFlags ? inFlags[slot.id] : (inVariable ?? inFiles[slot.id]);
      if (value !== undefined) request.given[key] = value;
      if (inVariable !== undefined && !(slot.id in inFlags)) request.fromEnvironment.push(key);
    }
    return request;
  });
}

/** Copies the vendors' environment variables to Slipway's names for them, which are preserved through sudo. */
export function carryVariables(apps: App[], environment: Environment): void {
  for (const { name, inputs } of apps) {
    for (const names of Object.entries(inputs).map(([key, input]) => inputVariables(name, key, input))) {
      const set = names.find((each) => isSetIn(environment, each));
      if (set) environment[names[0]] = environment[set];
    }
  }
}

function slotOf(app: App, key: string, input: Input, isInFile = false): Slot {
  const setting = { ...input, variables: inputVariables(app.name, key, input) };
  return { id: `${app.name}.${key}`, setting, code: BAD_INPUT, file: isInFile ? `${inputName(key)} file` : undefined };
}

function fromFlags(apps: App[], flags: string[]): Values {
  const values: Values = {};
  const lists = new Map<string, string[]>();
  for (const flag of flags) {
    const [, name, text] = /^([^=]+?)\s*=(.*)$/s.exec(flag) ?? [];
    if (name === undefined || text === undefined) throw badInput('--set takes NAME=VALUE.');
    const complain = complaintAbout(BAD_INPUT, `--set ${name}`);
    const slot = findSlot(apps, name, complain);
    const { id, setting } = slot;
    if (unwrap(text) === '') {
      values[id] = null;
      continue;
    }
    if (setting.secret && !slot.file) {
      secret(unwrap(text));
      const fix = `Set ${setting.variables?.[0]}, or pass --set ${name}-file=PATH.`;
      throw badInput(`${name} is secret, and other users can read command lines.`, fix);
    }
    const texts = [...(setting.repeats ? (lists.get(id) ?? []) : []), text];
    lists.set(id, texts);
    values[id] = readWritten(slot, texts, complain);
  }
  return values;
}

function fromFile(apps: App[], path: string): Values {
  const file = readYamlMap(path, 'values file', { asText: true });
  const places = Object.entries(file.data).flatMap(([name, raw]) =>
    isMap(raw) && appNamed(apps, name) ? Object.keys(raw).map((inner) => [name, inner]) : [[name]],
  );
  return readKeys(file, places, (name, complain) => findSlot(apps, name, complain));
}

const appNamed = (apps: App[], name: string): App | undefined =>
  apps.find((app) => plainName(app.name) === plainName(name));

/** Finds the input with this name. For a secret input, `NAME-file` is a file that contains the value. */
function findSlot(apps: App[], written: string, complain: Complaint): Slot {
  const [first = '', ...rest] = written.split('.');
  const owner = rest.length > 0 ? appNamed(apps, first) : undefined;
  const name = owner ? rest.join('.') : written;
  const candidates = owner ? [owner] : apps;
  const slots = candidates.flatMap((app) => {
    const all = Object.entries(app.inputs);
    const exact = all.find(([key]) => plainName(key) === plainName(name));
    const found = exact ?? all.find(([key, input]) => input.secret && `${plainName(key)}file` === plainName(name));
    return found ? [{ app, slot: slotOf(app, ...found, !exact) }] : [];
  });
  if (slots.length > 1) {
    throw complain(`is an input of several apps: write ${slots.map(({ app }) => `${app.name}.${name}`).join(' or ')}.`);
  }
  if (slots[0]) return slots[0].slot;
  if (apps.length === 0) throw complain('is for an app, but no --app was passed.');
  const known = candidates.flatMap((app) => Object.keys(app.inputs).map(inputName));
  throw complain(`is not an input of ${candidates.map((app) => app.name).join(' or ')}.${suggest(name, known)}`);
}

interface Origins {
  /** Answers to prompts are added here, so that nothing is asked twice in one run. */
  given: Values;
  remembered?: Values;
  /** Omitted while there is no cluster. */
  kube?: Kube;
  /** Omitted when the run is not interactive. */
  prompts?: Pick<Prompts, 'text' | 'secret'>;
}

/**
 * Uses passed values, then stored values, then values detected in the cluster, then prompts. Defaults are not applied.
 */
export async function chooseValues(app: App, origins: Origins, purpose: Purpose = 'install'): Promise<Values> {
  const { given, remembered = {}, kube, prompts } = origins;
  const isSet = ([key, value]: [string, unknown]): boolean => Object.hasOwn(app.inputs, key) && value != null;
  const stated = Object.fromEntries(Object.entries({ ...remembered, ...given }).filter(isSet));
  const detected = (kube && (await app.detect?.(withDefaults(app.inputs, stated), kube))) ?? {};
  const chosen = { ...Object.fromEntries(Object.entries(detected).filter(isSet)), ...stated };

  for (let missing = missingFrom(app, chosen, purpose); missing[0]; missing = missingFrom(app, chosen, purpose)) {
    if (!prompts) throw missingInputs(app, missing);
    const [key, input] = missing[0];
    const answer = await prompts[input.secret ? 'secret' : 'text'](`${input.help} (${app.name}: ${inputName(key)})`);
    given[key] = parseTyped(input, [answer], complaintAbout(BAD_INPUT, inputName(key)));
    chosen[key] = given[key];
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
      ? `${inputVariables(app.name, key, input)[0]} or --set ${inputName(key)}-file=PATH`
      : `--set ${inputName(key)}=VALUE`,
  );
  return usageError(
    'input-missing',
    `${app.name} needs ${missing.map(([key]) => inputName(key)).join(', ')}.`,
    `Set ${ways.join('; ')}. \`slipway app list ${app.recipe ?? app.name}\` describes every input.`,
  );
}
