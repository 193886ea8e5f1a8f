import { isMap, valueAt } from '../../../engine/values.ts';
import { readUserFile, suggest } from '../../../settings/input.ts';
import { InvalidValue, imageName, matching, type Parser, url } from '../../../settings/parsers.ts';
import { badInput } from '../../framework/inputs.ts';
import { type NvkeValues, templateSafe } from './inputs.ts';

/** No registry answers to this name, so an image under it can only be staged. */
const STAGED_ONLY = 'nvke.local/';
const STAGED = { controller: `${STAGED_ONLY}nke-controller:site`, profiles: `${STAGED_ONLY}controller-profiles:site` };

export interface StackConfig {
  nico: { endpoint: string; orgID: string; apiName: string };
  images: { controller?: string; profiles?: string };
  mirror?: string;
}

const endpoint: Parser<string> = (value) => {
  url(matching(/^https?:\/\//, 'an http or https address')(value));
  return templateSafe(value);
};

const pinnedImage: Parser<string> = (value) => {
  const tag = /(?:@sha256)?:[^/:]+$/.exec(imageName(value))?.[0];
  if (!tag || tag === ':latest') throw new InvalidValue('needs a digest, or a tag other than latest');
  return value;
};

const KEYS: Record<string, Parser<string>> = {
  'nico.endpoint': endpoint,
  'nico.orgID': templateSafe,
  'nico.apiName': templateSafe,
  'images.controller': pinnedImage,
  'images.profiles': pinnedImage,
  mirror: matching(/^[\w.-]+(:\d+)?(\/[\w.-]+)*$/, 'host[:port][/prefix], with no scheme'),
};

/** The user's stack config, checked, with the staged images' names filled in where there is no release. */
export function readStackConfig({ stackConfig, release }: Pick<NvkeValues, 'stackConfig' | 'release'>): StackConfig {
  const text = readUserFile(stackConfig, 'stack config');
  let data: unknown;
  try {
    data = JSON.parse(text);
  } catch (error) {
    throw badInput(
      `The stack config ${stackConfig} is not JSON: ${(error as Error).message.replace('JSON Parse error: ', '')}.`,
      'Correct it. JSON has no comments, and no comma before a closing bracket.',
    );
  }
  const problems = isMap(data) ? unknownKeys(data) : ['it is not a JSON object'];
  const read = (key: string): string | undefined => {
    const found = valueAt(data, ...key.split('.')) ?? '';
    try {
      if (typeof found !== 'string') throw new InvalidValue('must be text');
      if (found.includes('REPLACE_')) throw new InvalidValue('is still a REPLACE_ placeholder');
      if (!found.trim() && key.startsWith('nico.')) throw new InvalidValue('is required');
      return found.trim() ? KEYS[key]?.(found.trim()) : undefined;
    } catch (error) {
      if (!(error instanceof InvalidValue)) throw error;
      problems.push(`${key} ${error.message}`);
      return undefined;
    }
  };
  const [endpoint = '', orgID = '', apiName = '', controller, profiles, mirror] = Object.keys(KEYS).map(read);
  if (release && [controller, profiles].some((image) => image?.startsWith(STAGED_ONLY))) {
    problems.push('images names staged images, which would override those of the release: leave them empty');
  }
  if (problems.length > 0) throw badInput(`In the stack config ${stackConfig}, ${problems.join('; ')}.`);
  const images = release
    ? { controller, profiles }
    : { controller: controller ?? STAGED.controller, profiles: profiles ?? STAGED.profiles };
  return { nico: { endpoint, orgID, apiName }, images, mirror };
}

/** Those of the two images that no node can pull. */
export function imagesToStage({ images }: StackConfig, values: NvkeValues): StackConfig['images'] {
  if (values.release) return {};
  return Object.fromEntries(
    Object.entries(images).filter(([, name]) => values.images || name?.startsWith(STAGED_ONLY)),
  );
}

function unknownKeys(data: Record<string, unknown>): string[] {
  const known = Object.keys(KEYS);
  const isSection = (key: string): boolean => known.some((each) => each.startsWith(`${key}.`));
  return Object.entries(data)
    .flatMap(([key, value]) =>
      isSection(key) && isMap(value) ? Object.keys(value).map((inner) => `${key}.${inner}`) : [key],
    )
    .filter((key) => !known.includes(key))
    .map((key) => `${key} is not a key of it${suggest(key, known).replace(/^ Did(.*)/, ' (did$1)')}`);
}
