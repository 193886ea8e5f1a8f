import { createHash } from 'node:crypto';
import * as z from 'zod/mini';
import { proxyEnvironment, withoutCredentials } from '../../host/proxy.ts';
import { readUserFile } from '../../settings/input.ts';
import type { Overrides } from '../../settings/resolve.ts';
import { type LocalCluster, MADE_CLUSTER, type MadeCluster } from '../distro.ts';
import type { ClusterTool, FoundCluster, IngressPorts, Shape } from './tool.ts';

const text = z.optional(z.string());
const daemon = z.object({ program: z.enum(['docker', 'podman']), address: text, context: text, id: text });
export type RecordedDaemon = z.infer<typeof daemon>;

/** The details of a container cluster's entry in the receipt. */
const details = z.object({
  /** This is false until the tool has created the cluster. An install may delete the cluster only while it is false. */
  finished: z.boolean(),
  daemon: z.optional(daemon),
  shape: z.optional(z.record(z.string(), z.union([z.string(), z.number(), z.boolean()]))),
  ingressPorts: z.optional(z.object({ http: z.number(), https: z.number() })),
});
type Details = z.infer<typeof details>;

export function recorded({ receipt, key }: Pick<LocalCluster, 'receipt' | 'key'>): Details | undefined {
  return details.safeParse(receipt.find(MADE_CLUSTER, key)?.details).data;
}

export function record(
  { receipt, key }: LocalCluster,
  made: Omit<Details, 'shape'> & { shape?: Shape },
): Promise<void> {
  return receipt.record({ kind: MADE_CLUSTER, id: key, scope: 'cluster', details: JSON.parse(JSON.stringify(made)) });
}

/** The live state takes precedence, because the receipt may be lost, or the user may have replaced the cluster. */
export function isOurs(site: LocalCluster, found: FoundCluster): boolean {
  return found.marked ?? site.receipt.find(MADE_CLUSTER, site.key) !== undefined;
}

export function isPartlyCreated(site: LocalCluster, found: FoundCluster): boolean {
  return isOurs(site, found) && recorded(site)?.finished === false;
}

export function ingressPorts(site: LocalCluster): IngressPorts | undefined {
  return recorded(site)?.ingressPorts;
}

const digest = (text: string): string => createHash('sha256').update(text).digest('hex').slice(0, 16);

/** Files are compared by content. Only a digest is stored, because they may contain secrets. */
export function shapeOf(tool: ClusterTool, site: LocalCluster): Shape {
  const { kubernetesVersion, nodeImage, podCidr, serviceCidr, registryMirror, caFile } = site.settings;
  const { HTTP_PROXY, HTTPS_PROXY } = withoutCredentials(proxyEnvironment());
  const registries = { '--registry-mirror': registryMirror, '--ca-file': digestOf(caFile, 'CA file') };
  return {
    '--kubernetes-version': kubernetesVersion,
    '--node-image': nodeImage,
    '--workers': tool.workers(site),
    '--pod-cidr': podCidr,
    '--service-cidr': serviceCidr,
    HTTP_PROXY,
    HTTPS_PROXY,
    ...(tool.followsRegistryFiles ? {} : registries),
    ...tool.shape(site),
  };
}

export function digestOf(file: string | undefined, what: string): string | undefined {
  return file && digest(readUserFile(file, what).trim());
}

/** These settings also affect Slipway itself, such as its own downloads. */
const ALSO_OF_SLIPWAY = ['--registry-mirror', '--ca-file', '--environment'];
/** If the receipt is lost, the original values of these settings are unknown. */
const UNKNOWN = {
  '--pod-cidr': 'podCidr',
  '--service-cidr': 'serviceCidr',
  '--distro-config': 'distroConfig',
} as const;

/** Compares the settings with those that Slipway created the cluster with. */
export function compareWithMade(
  tool: ClusterTool,
  site: LocalCluster,
  found: FoundCluster,
  given: Overrides,
): MadeCluster {
  const { shape: was, ingressPorts } = recorded(site) ?? {};
  const { '--workers': workers, ...wanted } = shapeOf(tool, site);
  // For kind and k3d, the node image decides the Kubernetes version.
  if (site.settings.nodeImage && tool.type !== 'minikube') delete wanted['--kubernetes-version'];
  const isChanged = (name: string): boolean =>
    was ? wanted[name] !== was[name] : name in UNKNOWN && given[UNKNOWN[name as keyof typeof UNKNOWN]] !== undefined;
  const fixed: MadeCluster['fixed'] = Object.keys(wanted)
    .filter((name) => wanted[name] !== undefined && isChanged(name))
    // Only the digest of the old file is known. The current path is kept, so that it is used to recreate the cluster.
    .map((name) => ({
      name,
      was: name === '--distro-config' ? was?.[name] && site.settings.distroConfig : was?.[name],
      stays: !was || ALSO_OF_SLIPWAY.includes(name),
    }));
  // `add-worker` changes the number of workers, but not the setting.
  const isAsked = workers !== was?.['--workers'] || given.workers !== undefined;
  if (workers !== undefined && workers !== found.workers && isAsked)
    fixed.push({ name: '--workers', was: was?.['--workers'] });
  return { fixed, lacksIngressPorts: !!tool.mapsIngressOnce && !!was && !ingressPorts };
}
