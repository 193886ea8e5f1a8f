import { readdir, stat } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { coerce, lt, maxSatisfying } from 'semver';
import { cachePath, isIntact, sha256OfFile, withEntry } from '../../download/cache.ts';
import { download, fetchText, seedCache } from '../../download/download.ts';
import { ensureTool } from '../../download/tools.ts';
import { writeCaBundle } from '../../download/trust.ts';
import { PINNED } from '../../download/versions.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { mergeValues } from '../../engine/values.ts';
import { commandFailed, type ExecOptions, exec, lastLines, run } from '../../host/exec.ts';
import { ifPresent, inScratchDirectory, makeDirectory } from '../../host/files.ts';
import { cacheDirectory } from '../../host/paths.ts';
import type { Settings } from '../../settings/table.ts';
import { withKubeconfig } from '../child-kubeconfig.ts';
import type { ClusterAccess } from '../kubeconfig.ts';
import type { KubeObject } from '../objects.ts';
import { parseManifest } from './manifest.ts';
import type { Chart, Release } from './release.ts';

/** This is the first Helm version that supports release labels. */
const OLDEST_HELM = '3.13.0';

export interface Helm {
  major: number;
  /** Returns standard output. `values` go to standard input, for `--values=-`. */
  run(argv: string[], options?: { values?: object[]; signal?: AbortSignal; env?: ExecOptions['env'] }): Promise<string>;
}

/** Uses the host's Helm, or downloads one. Without `access`, Helm gets an empty kubeconfig. */
export async function openHelm(settings: Settings, activity: Activity, access?: ClusterAccess): Promise<Helm> {
  const program = await ensureTool('helm', settings, activity);
  const env = {
    // These variables could make Helm use a different release storage than the Secrets that Slipway reads.
    ...Object.fromEntries(
      Object.keys(process.env).flatMap((name) => (/^HELM_(DRIVER|DEBUG)/.test(name) ? [[name, undefined]] : [])),
    ),
    KUBECONFIG: '/dev/null',
    HELM_NO_PLUGINS: '1',
    HELM_CACHE_HOME: join(cacheDirectory(), 'helm'),
  };
  const version = coerce(await run([program, 'version', '--short'], { env, signal: activity.signal }));
  if (!version || lt(version, OLDEST_HELM)) {
    throw new SlipwayError('helm-too-old', `${program} is Helm ${version ?? 'of an unknown version'}.`, {
      fix: `Upgrade it to ${OLDEST_HELM} or later, or remove it from PATH so that Slipway downloads its own.`,
    });
  }
  return {
    major: version.major,
    async run(argv, { values, signal = activity.signal, env: more } = {}) {
      const input = values && JSON.stringify(mergeValues(values));
      const result = await withKubeconfig(access ?? { files: [env.KUBECONFIG] }, (reach) =>
        exec([program, ...argv], {
          env: { ...env, ...reach, HELM_KUBECONTEXT: access?.context, ...more },
          signal,
          input,
        }),
      );
      if (result.code === 0) return result.stdout;
      const failure = commandFailed(['helm', ...argv.slice(0, 2)], result);
      if (failure.code === 'disk-full') throw failure;
      throw new SlipwayError('helm-failed', failure.message, {
        evidence: lastLines(result.stderr),
        fix: 'Fix the error that Helm reports. If you passed your own values, check them first. Then run the same command.',
      });
    },
  };
}

interface Index {
  entries?: Record<string, { version: string; digest?: string; urls?: string[] }[] | undefined>;
}

const repositoryOf = ({ repository = '' }: Chart): string => repository.replace(/\/+$/, '');

/** The chart's key in the download cache. After `seedCache` with this key, an install does not need the repository. */
export function chartAddress(chart: Chart): string {
  return `${repositoryOf(chart)}/${encodeURIComponent(`${chart.name}-${chart.version ?? 'newest'}`)}.tgz`;
}

/** Returns a value that identifies the chart, without contacting its repository. */
export async function chartIdentity(chart: Chart): Promise<unknown> {
  if (chart.repository) return chartAddress(chart);
  const path = await localPath(chart);
  if ((await stat(path)).isFile()) return sha256OfFile(path);
  const files: string[][] = [];
  for (const name of (await readdir(path, { recursive: true })).sort()) {
    if ((await stat(join(path, name))).isFile()) files.push([name, await sha256OfFile(join(path, name))]);
  }
  return files;
}

/**
 * Returns the path to pass to Helm: a verified archive in the cache, downloaded at most once, or the user's own chart.
 */
export async function fetchChart(chart: Chart, settings: Settings, activity: Activity): Promise<string> {
  if (!chart.repository) return localPath(chart);
  const entry = cachePath(chartAddress(chart));
  if (await isIntact(entry)) return entry;
  activity.progress(`Fetching the chart ${chart.name}`);
  if (chart.repository.startsWith('oci://')) return fromRegistry(chart, settings, activity);
  // An index can have many megabytes, so a second caller waits for the first one instead of downloading it again.
  const fetchOnce = async () => ((await isIntact(entry)) ? entry : fromRepository(chart, settings, activity));
  return withEntry(cachePath(`${chartAddress(chart)}.fetching`), fetchOnce, activity.signal);
}

async function localPath({ name }: Chart): Promise<string> {
  if (await ifPresent(stat(name))) return resolve(name);
  throw usageError(
    'chart-not-found',
    `There is no chart at ${name}.`,
    'Check the path, or specify the chart repository.',
  );
}

async function fromRepository(chart: Chart, settings: Settings, activity: Activity): Promise<string> {
  const indexUrl = `${repositoryOf(chart)}/index.yaml`;
  const listed = parseIndex(await fetchText(indexUrl, settings, activity.signal))?.entries?.[chart.name] ?? [];
  const versions = listed.map(({ version }) => String(version));
  const best = versions.find((each) => each === chart.version) ?? maxSatisfying(versions, chart.version ?? '*');
  const { digest, urls: [location] = [] } = listed[versions.indexOf(best ?? '')] ?? {};
  const name = `chart ${chart.name} ${best ?? chart.version ?? ''}`.trim();
  if (!location) {
    throw new SlipwayError('chart-not-found', `${indexUrl} does not list the ${name}.`, {
      evidence: versions.length > 0 ? `Available versions include ${versions.slice(0, 5).join(', ')}.` : undefined,
      fix: 'Check the name and version. If you use --mirror, update its copy of the index.',
    });
  }
  if (location.startsWith('oci://')) return fromRegistry(chart, settings, activity, location);
  if (!digest) {
    throw new SlipwayError('checksum-missing', `The ${name} cannot be verified: ${indexUrl} lists no digest.`, {
      fix: 'Regenerate the index with `helm repo index`.',
    });
  }
  const sha256 = digest.replace(/^sha256:/, '');
  const url = new URL(location, indexUrl).href;
  const file = await download({ name, url, checksum: { sha256 } }, settings, activity);
  // A version range may resolve differently later, so only an exact version is cached under the chart's own key.
  if (best !== chart.version || url === chartAddress(chart)) return file;
  return seedCache(chartAddress(chart), file, sha256);
}

/** An index can be many megabytes, and only Bun's native parser is fast enough for that. */
function parseIndex(text: string): Index | undefined {
  try {
    return Bun.YAML.parse(text) as Index;
  } catch {
    return undefined;
  }
}

/** Helm checks what it pulls against the digests in the registry's manifest. */
async function fromRegistry(
  chart: Chart,
  settings: Settings,
  activity: Activity,
  reference = `${repositoryOf(chart)}/${chart.name}`,
): Promise<string> {
  const helm = await openHelm(settings, activity);
  const mirror = settings.registryMirror?.replace(/^https?:/, 'oci:');
  await makeDirectory(cacheDirectory());
  const pull = async (scratch: string): Promise<string> => {
    const directory = join(scratch, 'pulled');
    await makeDirectory(directory);
    await helm.run([
      ...['pull', mirror ? reference.replace(/^oci:\/\/[^/]+/, () => mirror) : reference, `--destination=${directory}`],
      ...(chart.version ? [`--version=${chart.version}`] : []),
      ...(await transportFlags(settings, scratch)),
    ]);
    const archive = join(directory, (await readdir(directory))[0] ?? '');
    const sha256 = await sha256OfFile(archive);
    return seedCache(chartAddress({ ...chart, version: chart.version ?? sha256 }), archive, sha256);
  };
  return inScratchDirectory(pull, join(cacheDirectory(), 'chart-'));
}

/** With --ca-file, Helm trusts no other CA, and it ignores --plain-http if both flags are set. */
async function transportFlags({ registryMirror, caFile }: Settings, scratch: string): Promise<string[]> {
  if (registryMirror?.startsWith('http:')) return ['--plain-http'];
  return caFile ? [`--ca-file=${await writeCaBundle(caFile, scratch)}`] : [];
}

/** The values of `.Capabilities` in a chart's templates. */
interface ChartCapabilities {
  kubeVersion?: string;
  apiVersions?: string[];
}

/** Renders every object of a release, including CRDs and hooks but not tests. This needs no cluster. */
export async function renderChart(
  release: Release,
  settings: Settings,
  activity: Activity,
  capabilities?: ChartCapabilities,
): Promise<KubeObject[]> {
  return parseManifest((await templateChart(release, settings, activity, capabilities)).rendered);
}

export async function templateChart(
  { name, namespace, chart, values }: Release,
  settings: Settings,
  activity: Activity,
  { kubeVersion = PINNED.k3s, apiVersions = [] }: ChartCapabilities = {},
): Promise<{ chartPath: string; rendered: string }> {
  const helm = await openHelm(settings, activity);
  const chartPath = await fetchChart(chart, settings, activity);
  const argv = [
    'template',
    name,
    chartPath,
    `--namespace=${namespace}`,
    '--values=-',
    '--include-crds',
    '--skip-tests',
  ];
  const told = [`--kube-version=${kubeVersion}`, ...apiVersions.map((version) => `--api-versions=${version}`)];
  return { chartPath, rendered: await helm.run([...argv, ...told], { values }) };
}
