import { resolve } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import { fail, pass } from '../../engine/findings.ts';
import { doneIf } from '../../engine/plan.ts';
import { type Values, valueAt, withoutUnset } from '../../engine/values.ts';
import { describe, type KubeObject, named } from '../../kube/objects.ts';
import { dnsLabel, duration, InvalidValue, lowerCase, matching, type Parser, text } from '../../settings/parsers.ts';
import { parseTyped, refusalOf } from '../../settings/setting.ts';
import type { AppPart, AppStep, StepName } from '../framework/app.ts';
import { chartAt, chartLocation, gitRef, type Inputs } from '../framework/inputs.ts';
import { apply, helm, kustomize, patch } from '../framework/parts/apply.ts';
import { check, hasCrd, programFinding } from '../framework/parts/check.ts';
import { exec } from '../framework/parts/exec.ts';
import { http } from '../framework/parts/http.ts';
import { hasCondition, hasField, hasRolledOut, wait, waitForLog } from '../framework/parts/wait.ts';
import type { RecipeStep } from './schema.ts';
import { type Complain, fillText, fillUrl, type Path, placeholdersIn, substitute } from './substitute.ts';

interface Filling {
  id: string;
  /** The directory of the recipe file. */
  directory: string;
  inputs: Inputs;
  values: Values;
  /** Its paths are relative to the step. */
  complain: Complain;
}

type ObjectName = NonNullable<RecipeStep['patch']>['target'];

const address = matching(/^https?:\/\/[^\s/@]+(\/\S*)?$/, 'an http or https address with no user name or password');
const digest = lowerCase(matching(/^[0-9a-f]{64}$/, '64 hexadecimal digits'));

/** One step of a recipe, with its inputs filled in, as the same part that a built-in app would use. */
export function toPart(step: RecipeStep, filling: Filling): AppPart {
  const { id, directory, values, complain } = filling;
  /** Reads the text at a path in the step, fills in its inputs, and validates it with this parser. */
  const read = <T = string>(at: Path, kind: Parser<T> = text as Parser<T>, fill = fillText): T => {
    const filled = fill(String(at.reduce<unknown>((inner, key) => (inner as Values)[key], step)), values);
    try {
      if (filled === '') throw new InvalidValue('needs a value: is an input unset?');
      return kind(filled);
    } catch (error) {
      throw complain(at, refusalOf(error, filled));
    }
  };
  const optional = (template: string | undefined): string | undefined =>
    (template && fillText(template, values)) || undefined;
  const texts = (map: object | undefined): Record<string, string> | undefined =>
    map && Object.fromEntries(Object.entries(substitute(map, values)).map(([key, value]) => [key, String(value)]));
  const object = (target: ObjectName, at: Path): KubeObject =>
    named(target, read([...at, 'name']), optional(target.namespace));
  const hint = optional(step.hint);
  const name = (title: string): StepName => ({
    id,
    title: optional(step.title) ?? title,
    timeoutMs: step.timeout === undefined ? undefined : read(['timeout'], duration),
    explain: async ({ code, message, evidence }) =>
      hint ? new SlipwayError(code, message, { evidence, fix: hint }) : undefined,
  });

  if (step.check?.program) {
    const program = read(['check', 'program']);
    return check(async () => programFinding(program, hint));
  }
  if (step.check) {
    const crd = read(['check', 'crd']);
    return check(async ({ kube }) =>
      (await hasCrd(kube, crd))
        ? pass(`crd.${crd}`, `The cluster has the CRD ${crd}.`)
        : fail(`crd.${crd}`, `The cluster does not have the CRD ${crd}.`, hint ?? 'Install what provides it.'),
    );
  }
  if (step.apply) {
    const { objects, url, sha256 } = step.apply;
    const namespace = optional(step.apply.namespace);
    if (objects) {
      const filled = (substitute(objects, values) as KubeObject[]).map((each, index) => ({
        ...each,
        metadata: { ...each.metadata, name: read(['apply', 'objects', index, 'metadata', 'name']) },
      }));
      return apply({ ...name(`Apply ${filled.map(describe).join(', ')}`), objects: filled, namespace });
    }
    const where = url ? read(['apply', 'url'], address, fillUrl) : resolve(directory, read(['apply', 'file']));
    const from = url ? { url: where, sha256: optional(sha256) && read(['apply', 'sha256'], digest) } : where;
    return apply({ ...name(`Apply ${where}`), from, namespace, images: texts(step.apply.images) });
  }
  if (step.helm) {
    const where = read(['helm', 'chart'], (chart) =>
      chartLocation(chart.includes('://') ? chart : resolve(directory, chart)),
    );
    const release = {
      name: read(['helm', 'release'], dnsLabel),
      namespace: read(['helm', 'namespace'], dnsLabel),
      chart: chartAt(where, optional(step.helm.version)),
      values: [substitute(step.helm.values ?? {}, values)],
    };
    return helm({ ...name(`Install the Helm release ${release.name}`), release });
  }
  if (step.kustomize) {
    const { repository, namespace, images, patches } = step.kustomize;
    const git = repository
      ? { repository: read(['kustomize', 'repository'], address), ref: read(['kustomize', 'ref'], gitRef) }
      : undefined;
    const path = git ? read(['kustomize', 'path']) : resolve(directory, read(['kustomize', 'path']));
    const overlay = { namespace: optional(namespace), images: texts(images), patches: substitute(patches, values) };
    return kustomize({ ...name(`Apply the kustomization ${path}`), git, path, ...overlay });
  }
  if (step.patch) {
    const target = object(step.patch.target, ['patch', 'target']);
    const spec = { ...step.patch, target, patch: substitute(step.patch.patch, values) };
    return patch({ ...name(`Patch ${describe(target)}`), ...spec });
  }
  if (step.wait?.log) {
    const field = (key: string): string => read(['wait', 'log', key]);
    const log = { namespace: field('namespace'), selector: field('selector'), texts: [field('text')] };
    return waitForLog({ ...name(`Wait for "${field('text')}" in the log`), ...log });
  }
  if (step.wait) {
    const [[kind, given]] = Object.entries(step.wait) as [[string, ObjectName]];
    const target = object(given, ['wait', kind]);
    const field = (key: string): string => read(['wait', kind, key]);
    const until = step.wait.rollout
      ? hasRolledOut(target)
      : step.wait.condition
        ? hasCondition(target, field('type'))
        : hasField(target, field('path'), field('equals'));
    return wait({ ...name(`Wait for ${describe(target)}`), until });
  }
  if (step.http) {
    const { method = 'GET', headers, body, expect, capture } = step.http;
    const url = read(['http', 'url'], address, fillUrl);
    const action = http({
      ...name(`${method} ${url}`),
      ...{ url, method, headers: texts(headers), body: substitute(body, values) },
      expect: expect && { ...substitute(expect, values), text: optional(expect.text) },
      capture: capture && ((answer) => captured(answer, capture, filling.inputs)),
    });
    if (!capture) return action;
    // Such a call often revokes the result of the previous call, so it is made only if a captured input is missing.
    return {
      ...action,
      inspect: async ({ record }) => doneIf(Object.keys(capture).every((key) => key in record.inputs)),
    };
  }
  const { command = [], env, input, expect, tools } = step.exec ?? {};
  for (const { input: key = '', written, at } of placeholdersIn(command)) {
    // With the input unset, a path such as /srv/app/NAME would name the whole parent directory.
    if (command[Number(at[0])] !== written && values[key] === undefined) {
      const fix = `Pass --set ${key}=VALUE, or add a default to the input, or add \`when: ${key}\` to the step.`;
      throw complain(['exec', 'command', ...at], `needs the input ${key}, which is unset.`, fix);
    }
  }
  const argv = substitute(command, values).map(String);
  return exec({
    ...name(`Run ${argv[0]}`),
    argv,
    env: texts(env),
    cwd: directory,
    input: optional(input),
    expect: optional(expect),
    tools,
  });
}

function captured(answer: unknown, capture: Record<string, string>, inputs: Inputs): Values {
  const entries = Object.entries(inputs).flatMap(([key, input]) => {
    const path = capture[key];
    if (!path) return [];
    const found = valueAt(answer, ...path.split('.'));
    const complain = (problem: string): Error =>
      new SlipwayError('app-call-failed', `${path} in the response ${problem}`, {
        fix: `Check the path, or set ${key} yourself.`,
      });
    if (found === undefined || typeof found === 'object') throw complain('is missing, or not a plain value.');
    return [[key, parseTyped(input, [String(found)], complain)]];
  });
  return Object.fromEntries(entries);
}

/**
 * Returns the host to which a step sends inputs from this machine. Helm values and objects are sent only to the
 * cluster.
 */
export function callOf({ http, apply, helm, kustomize }: RecipeStep, values: Values): AppStep['call'] {
  const sent = http
    ? [http.url, http.headers, http.body]
    : helm
      ? [helm.chart, helm.version]
      : [kustomize?.repository ?? apply?.url, kustomize?.ref, kustomize?.path];
  const inputs = placeholdersIn(sent).flatMap(({ input }) => input ?? []);
  const unknown = Object.fromEntries(inputs.map((key) => [key, `<${key}>`]));
  const where = fillText(String(sent[0] ?? ''), { ...unknown, ...withoutUnset(values) });
  // A chart's path may still become a URL after a step has captured the rest of it.
  if (!where || (helm && !/:\/\/|</.test(where))) return undefined;
  return { host: /^\w+:\/\/([^/?#]+)/.exec(where)?.[1] ?? where, inputs };
}
