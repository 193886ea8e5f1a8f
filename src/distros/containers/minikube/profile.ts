import { homedir } from 'node:os';
import { basename, join } from 'node:path';
import { findTool } from '../../../download/tools.ts';
import type { Activity } from '../../../engine/plan.ts';
import { exists } from '../../../host/files.ts';
import type { LocalCluster } from '../../distro.ts';
import { PROXY_DROP_IN, proxyFile } from '../proxy.ts';
import { CA_FILE, DEFAULT_HOSTS_IN_NODES, HOSTS_FILE, registryFolder } from '../registries.ts';
import { runTool, silently, type ToolOptions } from '../run-tool.ts';

export interface Profile {
  Name: string;
  Status?: string;
  Config?: { Driver?: string; MountString?: string; Nodes?: { Name: string; ControlPlane: boolean }[] } | null;
}

export function runMinikube(
  site: LocalCluster,
  args: string[],
  activity: Activity,
  options: ToolOptions = {},
): Promise<string> {
  const { runtime } = site.facts;
  const env = {
    // minikube reads these itself, as they were typed. Slipway passes what they mean as flags.
    MINIKUBE_DRIVER: undefined,
    MINIKUBE_CPUS: undefined,
    MINIKUBE_MEMORY: undefined,
    MINIKUBE_PROFILE: undefined,
    MINIKUBE_WANTUPDATENOTIFICATION: 'false',
    ...(runtime?.program === 'podman' && runtime.rootless && { MINIKUBE_ROOTLESS: 'true' }),
    ...options.env,
  };
  const end = args.includes('--') ? args.indexOf('--') : args.length;
  return runTool('minikube', site, args.toSpliced(end, 0, '-p', site.name), activity, { ...options, env });
}

export function hasProfile(name: string): Promise<boolean> {
  const home = process.env.MINIKUBE_HOME || homedir();
  return exists(join(home, basename(home) === '.minikube' ? '' : '.minikube', 'profiles', name));
}

/** minikube is asked only about a profile that has a folder, since any call to it writes in the user's home. */
export async function readProfile(site: LocalCluster, signal: AbortSignal): Promise<Profile | undefined> {
  if (!(await hasProfile(site.name))) return undefined;
  if (!(await findTool('minikube', site.settings))) return { Name: site.name };
  const listed = await runMinikube(site, ['profile', 'list', '-o', 'json'], silently(signal), { quiet: true });
  const { valid, invalid } = JSON.parse(listed) as Record<'valid' | 'invalid', Profile[] | null>;
  return [...(valid ?? []), ...(invalid ?? [])].find(({ Name }) => Name === site.name);
}

/** The names of its machines, which are also those of its containers and of its Kubernetes nodes. */
export function nodeNames({ Name: profile, Config }: Profile): string[] {
  return (Config?.Nodes ?? []).map(({ Name }) => (Name ? `${profile}-${Name}` : profile));
}

/** minikube's image has a file of its own for Docker Hub, which would hide the default. */
const DOCKER_HUB_IN_NODES = '/etc/containerd/certs.d/docker.io';

/**
 * Gives containerd the mirror, the CA and the proxy. minikube's own options reach only a node's Docker daemon, and its
 * folders for files and certificates would reach every other profile of this user too.
 */
export async function configureNodes(site: LocalCluster, activity: Activity, except: string[] = []): Promise<void> {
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
