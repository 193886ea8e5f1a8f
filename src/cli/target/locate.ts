import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { installedRole } from '../../distros/k3s/layout.ts';
import { listRecords, RECEIPT_FOLDER } from '../../distros/records.ts';
import { usageError } from '../../engine/errors.ts';
import type { ClusterIdentity } from '../../engine/receipt-format.ts';
import { ROOT_STATE } from '../../host/paths.ts';
import type { ClusterType, DistroType } from '../../settings/table/cluster.ts';
import type { Settings } from '../../settings/table.ts';

export type Located = ClusterIdentity & { type: ClusterType };

const DEFAULT_NAME = 'pipeops';
const K3S: Located = { type: 'k3s', name: 'k3s' };
/** Whichever cluster the kubeconfig points at. */
export const CURRENT_CONTEXT: Located = { type: 'existing', name: '' };

/** Any user can tell, though only root can look closer. */
export async function hasK3s(): Promise<boolean> {
  // A run that was killed as it began has left only a draft of its receipt.
  const receipts = await readdir(join(ROOT_STATE, RECEIPT_FOLDER)).catch(() => []);
  return !!installedRole() || receipts.some((name) => name.startsWith('k3s.json'));
}

/** The cluster that the settings name, or else the only one that this host knows. It never guesses between two. */
export async function locate(settings: Settings): Promise<Located | undefined> {
  const { clusterType, kubeconfig, context } = settings;
  if (clusterType === 'existing' || (clusterType === 'auto' && (kubeconfig || context))) return CURRENT_CONTEXT;
  if (clusterType !== 'auto') return locateOfType(clusterType, settings);

  const recorded = (await listRecords()).map(({ cluster }) => cluster as Located).filter(({ type }) => type !== 'k3s');
  const known = [...((await hasK3s()) ? [K3S] : []), ...recorded];
  const types = [...new Set(known.map(({ type }) => type))];
  const [type] = types;
  return type && type !== 'existing' && types.length === 1 ? locateOfType(type, settings) : theOnly(known);
}

export async function locateOfType(type: DistroType, settings: Settings): Promise<Located> {
  const { DISTROS } = await import('../../distros/list.ts');
  const name = DISTROS[type].requestedName(settings);
  if (name) return { type, name };
  const recorded = (await listRecords()).map(({ cluster }) => cluster as Located);
  return theOnly(recorded.filter((cluster) => cluster.type === type)) ?? { type, name: DEFAULT_NAME };
}

export function theOnly(clusters: Located[]): Located | undefined {
  if (clusters.length <= 1) return clusters[0];
  const choices = clusters.map(({ type, name, context }) => {
    if (type === 'existing') return `--context ${context}`;
    const variable = type === 'minikube' ? 'MINIKUBE_PROFILE' : `${type.toUpperCase()}_CLUSTER_NAME`;
    return type === 'k3s' ? '--cluster-type k3s' : `--cluster-type ${type} with ${variable}=${name}`;
  });
  throw usageError(
    'ambiguous-cluster',
    `This host knows ${clusters.length} clusters.`,
    `Say which one: ${choices.join('; or ')}.`,
  );
}
