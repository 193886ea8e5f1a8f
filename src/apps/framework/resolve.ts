import { usageError } from '../../engine/errors.ts';
import type { Values } from '../../engine/values.ts';
import type { Kube } from '../../kube/client.ts';
import { parseTyped } from '../../settings/typed.ts';
import type { App, Purpose } from './app.ts';
import { complaintAbout } from './given.ts';
import { type Input, inputName, variablesOf, withDefaults } from './inputs.ts';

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
