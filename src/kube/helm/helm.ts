import { readdir, stat } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { coerce, lt, maxSatisfying } from 'semver';
import { cachePath, isIntact, sha256OfFile } from '../../download/cache.ts';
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

/** The first with release labels. */
const OLDEST_HELM = '3.13.0';

export interface Helm {
  major: number;
  /** Returns standard output. `values` go to standard input, for `--values=-`. */
  run(argv: string[], options?: { values?: object[]; signal?: AbortSignal; env?: ExecOptions['env'] }): Promise<string>;
}

/** The host's Helm, or a downloaded one. Without `access` it is given no cluster. */
export async function openHelm(settings: Settings, activity: Activity, access?: ClusterAccess): Promise<Helm> {
  const program = await ensureTool('helm', settings, activity);
  const env = {
    // These could point Helm at another store than the one that Slipway reads.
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
      fix: `Upgrade it to ${OLDEST_HELM} or later, or take it off PATH so that Slipway downloads its own.`,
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
        fix: 'Mend what Helm reports, in your own values if you gave any, then run the same command.',
      });
    },
  };
}

interface Index {
  entries?: Record<string, { version: string; digest?: string; urls?: string[] }[] | undefined>;
}

const repositoryOf = ({ repository = '' }: Chart): string => repository.replace(/\/+$/, '');

/** The chart's key in the download cache. `seedCache` with it lets an install do without the repository. */
export function chartAddress(chart: Chart): string {
  return `${repositoryOf(chart)}/${encodeURIComponent(`${chart.name}-${chart.version ?? 'newest'}`)}.tgz`;
}

/** What tells this chart from any other, without asking its repository. */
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

/** The path to give Helm: a verified archive in the cache, fetched at most once, or the user's own chart. */
export async function fetchChart(chart: Chart, settings: Settings, activity: Activity): Promise<string> {
  if (!chart.repository) return localPath(chart);
  const entry = cachePath(chartAddress(chart));
  if (await isIntact(entry)) return entry;
  activity.progress(`Fetching the chart ${chart.name}`);
  return (chart.repository.startsWith('oci://') ? fromRegistry : fromRepository)(chart, settings, activity);
}

async function localPath({ name }: Chart): Promise<string> {
  if (await ifPresent(stat(name))) return resolve(name);
  throw usageError('chart-not-found', `There is no chart at ${name}.`, 'Check the path, or name its repository.');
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
      evidence: versions.length > 0 ? `It has ${versions.slice(0, 5).join(', ')}.` : undefined,
      fix: 'Check the name and version. If you use --mirror, bring its copy of the index up to date.',
    });
  }
  if (location.startsWith('oci://')) return fromRegistry(chart, settings, activity, location);
  if (!digest) {
    throw new SlipwayError('checksum-missing', `The ${name} cannot be verified: ${indexUrl} gives no digest.`, {
      fix: 'Have the index made again with `helm repo index`.',
    });
  }
  const sha256 = digest.replace(/^sha256:/, '');
  const url = new URL(location, indexUrl).href;
  const file = await download({ name, url, checksum: { sha256 } }, settings, activity);
  // The newest of today is not that of tomorrow, so only an exact version is kept under its own key.
  if (best !== chart.version || url === chartAddress(chart)) return file;
  return seedCache(chartAddress(chart), file, sha256);
}

/** An index runs to many megabytes, which only Bun's own parser reads quickly. */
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

/** Helm trusts nothing but its --ca-file, and ignores --plain-http when it is given both. */
async function transportFlags({ registryMirror, caFile }: Settings, scratch: string): Promise<string[]> {
  if (registryMirror?.startsWith('http:')) return ['--plain-http'];
  return caFile ? [`--ca-file=${await writeCaBundle(caFile, scratch)}`] : [];
}

/** What a chart is told of the cluster. */
interface ChartCapabilities {
  kubeVersion?: string;
  apiVersions?: string[];
}

/** Every object of a release, with its CRDs and hooks but not its tests. It needs no cluster. */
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
