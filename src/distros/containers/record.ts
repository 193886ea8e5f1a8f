import { createHash } from 'node:crypto';
import * as z from 'zod/mini';
import { proxyEnvironment, withoutCredentials } from '../../host/proxy.ts';
import { readUserFile } from '../../settings/input.ts';
import { type LocalCluster, MADE_CLUSTER } from '../distro.ts';
import type { ClusterTool, FoundCluster, IngressPorts, Shape } from './tool.ts';

/** The details of a container cluster's entry in the receipt. */
const details = z.object({
  /** False from before the tool is run until it has succeeded. Only then may an install delete the cluster. */
  finished: z.boolean(),
  shape: z.optional(z.record(z.string(), z.union([z.string(), z.number(), z.boolean()]))),
  ingressPorts: z.optional(z.object({ http: z.number(), https: z.number() })),
});
type Details = z.infer<typeof details>;

function recorded({ receipt, key }: LocalCluster): Details | undefined {
  return details.safeParse(receipt.find(MADE_CLUSTER, key)?.details).data;
}

export function record(
  { receipt, key }: LocalCluster,
  made: Omit<Details, 'shape'> & { shape?: Shape },
): Promise<void> {
  return receipt.record({ kind: MADE_CLUSTER, id: key, scope: 'cluster', details: JSON.parse(JSON.stringify(made)) });
}

/** The live state wins: the receipt may be lost, or the user may have put a cluster of their own in place of ours. */
export function isOurs(site: LocalCluster, found: FoundCluster): boolean {
  return found.marked ?? site.receipt.find(MADE_CLUSTER, site.key) !== undefined;
}

export function isHalfMade(site: LocalCluster, found: FoundCluster): boolean {
  return isOurs(site, found) && recorded(site)?.finished === false;
}

export function ingressPorts(site: LocalCluster): IngressPorts | undefined {
  return recorded(site)?.ingressPorts;
}

const digest = (text: string): string => createHash('sha256').update(text).digest('hex').slice(0, 16);

/** Files count by their content, and only as a digest, since they may hold secrets. */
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

/** A tool's own count of workers, where `--workers`, given or remembered, would silently beat it. */
export function overruled(count: number | undefined, { settings: { workers } }: LocalCluster): number | undefined {
  return workers === undefined || workers === count ? undefined : count;
}

export function digestOf(file: string | undefined, what: string): string | undefined {
  return file && digest(readUserFile(file, what).trim());
}

/** What the user must be told about a cluster that is there already, and that cannot be made to match the settings. */
export function mismatches(tool: ClusterTool, site: LocalCluster, found: FoundCluster): string[] {
  const cluster = `The ${tool.type} cluster ${site.name}`;
  if (!isOurs(site, found)) {
    return [
      `${cluster} was not made by Slipway. It is used as it is, and never deleted: settings for its version, nodes, ranges, registry mirror, CA and proxy do not apply, and its volumes stay where they are.`,
    ];
  }
  const was = recorded(site)?.shape;
  if (!was) return [];
  const changed = Object.entries(shapeOf(tool, site))
    .filter(([name, value]) => value !== undefined && value !== was[name])
    .filter(([name, value]) => name !== '--workers' || value !== found.workers)
    .map(([name]) => name);
  if (changed.length === 0) return [];
  const addWorker = tool.addWorker && changed.includes('--workers') ? ' `slipway add-worker` adds a worker.' : '';
  return [
    `${cluster} exists already, so a change of ${changed.join(', ')} has no effect on it.${addWorker} To make it anew, run \`slipway uninstall --uninstall-cluster --keep-data\`, then install with the new settings.`,
  ];
}
