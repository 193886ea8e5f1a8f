import { createHash } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { SlipwayError } from '../../../engine/errors.ts';
import type { Activity } from '../../../engine/plan.ts';
import { secret } from '../../../engine/redact.ts';
import { isMap, valueAt } from '../../../engine/values.ts';
import { commandFailed, exec } from '../../../host/exec.ts';
import { inScratchDirectory } from '../../../host/files.ts';
import type { Kube } from '../../../kube/client.ts';
import type { ReleaseName } from '../../../kube/helm/release.ts';
import { loadKubeconfig } from '../../../kube/kubeconfig.ts';
import { NODES, type Node } from '../../../kube/objects.ts';
import { readUserFile, suggest } from '../../../settings/input.ts';
import { InvalidValue, imageName, matching, type Parser, url } from '../../../settings/parsers.ts';
import { readYamlMap } from '../../../settings/yaml-file.ts';
import type { CheckContext } from '../../framework/app.ts';
import { badInput } from '../../framework/inputs.ts';
import { runCommand } from '../../framework/parts/exec.ts';
import { type NvkeValues, templateSafe } from './inputs.ts';

/** The inputs of one install, with the content of their files. */
export interface NvkeSite {
  values: NvkeValues;
  checkout: Checkout;
  stack: StackConfig;
  capiVersion: string;
}

export function readSite(values: NvkeValues): NvkeSite {
  const checkout = readCheckout(values.checkout);
  return { values, checkout, stack: readStackConfig(values), capiVersion: values.capiVersion ?? checkout.capiVersion };
}

export const nvkectl = (): string => process.env.NVKECTL || 'nvkectl';

/** The vendor's tools accept credentials only in environment variables. */
export function environmentOf({ values, checkout, capiVersion }: NvkeSite): Record<string, string | undefined> {
  if (process.env.GITHUB_TOKEN) secret(process.env.GITHUB_TOKEN);
  return {
    NVKECTL_NICO_TOKEN: values.nicoToken,
    NVKECTL_NODE_USER: values.nodeUser,
    NVKECTL_NODE_PASSWORD: values.nodePassword,
    NVKECTL_DATABASE_PASSWORD: values.databasePassword,
    NVKECTL_SPIRE_CA_CERT_FILE: values.spireCaCert,
    NVKECTL_SPIRE_CA_KEY_FILE: values.spireCaKey,
    CAPI_VERSION: capiVersion,
    CONTROLLER_NAMESPACE: checkout.controller.namespace,
  };
}

/** Runs one of the vendor's tools from the checkout's root. */
export function runVendor(site: NvkeSite, argv: string[], context: CheckContext & Activity): Promise<string> {
  return runCommand({ argv, env: environmentOf(site), cwd: site.values.checkout, tools: ['kubectl', 'helm'] }, context);
}

/**
 * The vendor's tools accept one kubeconfig and no context, so this returns a file whose current context is this
 * cluster.
 */
export async function findKubeconfig({ cluster, kube }: Pick<CheckContext, 'cluster' | 'kube'>): Promise<string> {
  for (const file of cluster.access.files) {
    const alone = await loadKubeconfig({ files: [file] }).catch(() => undefined);
    if (alone?.name === kube.connection.context && alone.server === kube.connection.server) return resolve(file);
  }
  throw new SlipwayError('nvke-kubeconfig', `No kubeconfig has ${kube.connection.context} as its current context.`, {
    fix: "NVKE's scripts cannot select a context. Pass --kubeconfig with the CLUSTER.kubeconfig that the bootstrap wrote.",
  });
}

/** Calls `work` with the flags that the check and the deploy share, and a private directory for more files. */
export function withSiteFlags<T>(
  site: NvkeSite,
  context: CheckContext,
  work: (flags: string[], directory: string) => Promise<T>,
): Promise<T> {
  const { sitespec, release } = site.values;
  return inScratchDirectory(async (directory) => {
    const stackConfig = join(directory, 'stack-config.json');
    await writeFile(stackConfig, JSON.stringify(site.stack));
    const flags = [
      '--sitespec',
      sitespec,
      '--stack-config',
      stackConfig,
      '--kubeconfig',
      await findKubeconfig(context),
    ];
    return work([...flags, ...(release ? ['--release', release] : [])], directory);
  });
}

/** The cluster's name and management address, as the vendor's tool reads them from the site spec. */
export async function readSiteSpec(site: NvkeSite, signal: AbortSignal): Promise<{ name: string; address?: string }> {
  const argv = [nvkectl(), 'inspect', 'sitespec', site.values.sitespec];
  const result = await exec(argv, { env: environmentOf(site), signal });
  const read = (variable: string): string | undefined =>
    new RegExp(`^${variable}='(.+)'$`, 'm').exec(result.stdout)?.[1];
  const name = read('SITE_NAME');
  if (result.code !== 0 || !name) throw commandFailed(argv, result);
  return { name, address: read('SITE_VIP') };
}

export function internalAddress({ metadata, status }: Node): string {
  return status?.addresses?.find(({ type }) => type === 'InternalIP')?.address ?? metadata.name;
}

export async function nodeAddresses(kube: Kube): Promise<string[]> {
  return (await kube.list(NODES)).map(internalAddress);
}

export const CHECK_SCRIPT = 'deploy/check-site.sh';
export const DEPLOY_SCRIPT = 'deploy/nvke-deploy.sh';
export const PATCH_SCRIPT = 'controller/hack/apply-capi-spiffe-exec-auth.sh';
export const DEPLOY_PATH = 'deploy/nico';
export const PROFILES = 'controller/profiles/example';
const ITEMS = `${DEPLOY_PATH}/nvke-deploy.yaml`;
const CONTROLLER_CHART = 'controller/deploy/charts/controller';
const PINS = 'make/tool-versions.mk';
const USUAL_CAPI = 'v1.13.6';

/** What a checkout installs. Names change from release to release, so they are read from it. */
interface Checkout {
  /** The Helm release of each Helm item, in install order. */
  releases: (ReleaseName & { item: string })[];
  controller: ReleaseName;
  database: ReleaseName;
  capiVersion: string;
}

export function readCheckout(directory: string): Checkout {
  const wrong = (problem: string): Error =>
    badInput(
      `${directory} is not an nvke checkout that Slipway supports: ${problem}.`,
      'Pass its root directory with --set checkout=PATH.',
    );
  const needed = [CHECK_SCRIPT, DEPLOY_SCRIPT, PATCH_SCRIPT, ITEMS, `${CONTROLLER_CHART}/Chart.yaml`];
  const missing = needed.find((file) => !existsSync(join(directory, file)));
  if (missing) throw wrong(`it has no ${missing}`);

  const items = [readYamlMap(join(directory, ITEMS), 'deploy path').data.items ?? []].flat() as Record<
    string,
    string
  >[];
  const releases = items
    .filter(({ type }) => type === 'helm')
    .map(({ name: item = '' }) => {
      const { data } = readYamlMap(join(directory, DEPLOY_PATH, item, 'release.yaml'), 'release file');
      const name = String(valueAt(data, 'release', 'name') ?? item);
      return { item, name, namespace: String(valueAt(data, 'release', 'namespace') ?? name) };
    });
  const releaseOf = (wanted: string): ReleaseName => {
    const found = releases.find(({ item }) => item === wanted);
    if (!found) throw wrong(`${ITEMS} lists no Helm item ${wanted}`);
    return found;
  };
  const pins = existsSync(join(directory, PINS)) ? readFileSync(join(directory, PINS), 'utf8') : '';
  const capiVersion = /^CAPI_VERSION\s*\?=\s*(\S+)/m.exec(pins)?.[1] ?? USUAL_CAPI;
  return { releases, controller: releaseOf('controller'), database: releaseOf('postgresql'), capiVersion };
}

/** Changes when the checkout or one of the files would deploy something else. */
export function fingerprint(directory: string, files: (string | undefined)[]): string {
  const inCheckout = [DEPLOY_PATH, CONTROLLER_CHART].flatMap((tree) =>
    readdirSync(join(directory, tree), { recursive: true, encoding: 'utf8' })
      // The deploy script itself downloads the charts' dependencies.
      .filter((name) => !name.endsWith('.tgz'))
      .map((name) => join(directory, tree, name)),
  );
  const hash = createHash('sha256');
  for (const file of [...inCheckout.sort(), join(directory, DEPLOY_SCRIPT), join(directory, PINS), ...files]) {
    if (file && statSync(file, { throwIfNoEntry: false })?.isFile()) hash.update(file).update(readFileSync(file));
  }
  return hash.digest('hex');
}

/** No registry has this name, so an image under it must be staged. */
const STAGED_ONLY = 'nvke.local/';
const STAGED = { controller: `${STAGED_ONLY}nke-controller:site`, profiles: `${STAGED_ONLY}controller-profiles:site` };

interface StackConfig {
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
      if (typeof found !== 'string') throw new InvalidValue('must be a string');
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

/** The images, of the two, that must be staged because no node can pull them. */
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
    .map((key) => `${key} is not a known key${suggest(key, known).replace(/^ Did(.*)/, ' (did$1)')}`);
}
