import { homedir } from 'node:os';
import { basename, join } from 'node:path';
import { findTool } from '../../../download/tools.ts';
import type { Activity } from '../../../engine/step.ts';
import { exists } from '../../../host/files.ts';
import type { Site } from '../../distro.ts';
import { runTool, silently, type ToolOptions } from '../run-tool.ts';

export interface Profile {
  Name: string;
  Status?: string;
  Config?: { Driver?: string; MountString?: string; Nodes?: { Name: string; ControlPlane: boolean }[] } | null;
}

export function runMinikube(
  site: Site,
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
export async function readProfile(site: Site, signal: AbortSignal): Promise<Profile | undefined> {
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
