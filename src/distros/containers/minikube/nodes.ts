import { join } from 'node:path';
import type { Activity } from '../../../engine/step.ts';
import { exists } from '../../../host/files.ts';
import type { Site } from '../../distro.ts';
import { PROXY_DROP_IN, proxyFile } from '../proxy.ts';
import { CA_FILE, DEFAULT_HOSTS_IN_NODES, HOSTS_FILE, registryFolder } from '../registries.ts';
import { nodeNames, readProfile, runMinikube } from './profile.ts';

/** minikube's image has a file of its own for Docker Hub, which would hide the default. */
const DOCKER_HUB_IN_NODES = '/etc/containerd/certs.d/docker.io';

/**
 * Gives containerd the mirror, the CA and the proxy. minikube's own options reach only a node's Docker daemon, and its
 * folders for files and certificates would reach every other profile of this user too.
 */
export async function configureNodes(site: Site, activity: Activity, except: string[] = []): Promise<void> {
  const [ca, hosts] = [join(registryFolder(site.key), CA_FILE), join(registryFolder(site.key), HOSTS_FILE)];
  const candidates: [source: string, target: string][] = [
    [ca, `${DEFAULT_HOSTS_IN_NODES}/${CA_FILE}`],
    [hosts, `${DEFAULT_HOSTS_IN_NODES}/${HOSTS_FILE}`],
    [hosts, `${DOCKER_HUB_IN_NODES}/${HOSTS_FILE}`],
    [proxyFile(site.key), PROXY_DROP_IN],
  ];
  const present = await Promise.all(candidates.map(([source]) => exists(source)));
  const copies = candidates.filter((_, index) => present[index]);
  const profile = copies.length > 0 ? await readProfile(site, activity.signal) : undefined;

  for (const node of (profile ? nodeNames(profile) : []).filter((name) => !except.includes(name))) {
    activity.progress(`Configuring the container runtime of ${node}`);
    for (const [source, target] of copies) await runMinikube(site, ['cp', source, `${node}:${target}`], activity);
    if (copies.some(([, target]) => target === PROXY_DROP_IN)) {
      const restart = 'sudo systemctl daemon-reload && sudo systemctl restart containerd';
      await runMinikube(site, ['ssh', '-n', node, '--', restart], activity);
    }
  }
}
