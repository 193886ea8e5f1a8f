import { join } from 'node:path';
import { mirrorEndpoint } from '../../download/registry.ts';
import { readCaFile } from '../../download/trust.ts';
import { type Contents, filesAre, makeDirectory, putFiles } from '../../host/files.ts';
import { clusterDirectory } from '../../host/paths.ts';
import type { Settings } from '../../settings/table.ts';
import type { LocalCluster } from '../distro.ts';

/** At each pull, containerd reads this directory for any registry that has no directory of its own. */
export const DEFAULT_HOSTS_IN_NODES = '/etc/containerd/certs.d/_default';
export const CA_FILE = 'ca.crt';
export const HOSTS_FILE = 'hosts.toml';

/**
 * This directory configures the mirror and the CA for the nodes. The CA is a copy, so the user can move the original.
 */
export function registryDirectory(key: string): string {
  return join(clusterDirectory(key), 'registries');
}

export function hostsToml({ registryMirror, caFile }: Pick<Settings, 'registryMirror' | 'caFile'>): string {
  const trust = caFile ? [`ca = "${DEFAULT_HOSTS_IN_NODES}/${CA_FILE}"`] : [];
  // containerd 1.7 ignores a file with no host table.
  const mirror = registryMirror
    ? [
        `[host.${JSON.stringify(mirrorEndpoint(registryMirror))}]`,
        'override_path = true',
        'capabilities = ["pull", "resolve"]',
        ...trust,
      ]
    : ['[host]'];
  return `${[...trust, ...mirror].join('\n')}\n`;
}

function wantedFiles({ key, settings }: LocalCluster): Contents {
  const { caFile, registryMirror } = settings;
  return {
    [join(registryDirectory(key), CA_FILE)]: caFile && readCaFile(caFile),
    [join(registryDirectory(key), HOSTS_FILE)]: (caFile || registryMirror) && hostsToml(settings),
  };
}

export function registryFilesAreCurrent(site: LocalCluster): Promise<boolean> {
  return filesAre(wantedFiles(site));
}

export async function writeRegistryFiles(site: LocalCluster): Promise<void> {
  await makeDirectory(registryDirectory(site.key));
  await putFiles(wantedFiles(site), { mode: 0o644 });
}
