// The commands' way in to an agent that runs outside any cluster. Each returns false when it is about a cluster.
import { HOST_CONFIG } from '../../agent/runtimes/runtime.ts';
import { exists } from '../../host/files.ts';
import type { Session } from '../session.ts';

export const WHY_ROOT = 'An agent on this host needs root';

function namesCluster({ settings }: Session): boolean {
  return settings.clusterType !== 'auto' || !!settings.kubeconfig || !!settings.context;
}

/** The form that was given decides; else an agent on this host is meant, unless a cluster is named. */
async function isAboutHost(session: Session): Promise<boolean> {
  const { agentVia, agent } = session.overrides;
  if (agent === false) return false;
  if (agentVia) return agentVia === 'docker' || agentVia === 'binary';
  return !namesCluster(session) && (await exists(HOST_CONFIG));
}

export async function installOnHost(session: Session): Promise<boolean> {
  if (!(await isAboutHost(session))) return false;
  await (await import('./install.ts')).install(session);
  return true;
}

export async function checkOnHost(session: Session): Promise<boolean> {
  if (!(await isAboutHost(session))) return false;
  await (await import('./check.ts')).check(session);
  return true;
}

/** `version` is a tag of the image, or a release of the program. */
export async function upgradeOnHost(session: Session, version?: string): Promise<boolean> {
  if (!(await isAboutHost(session))) return false;
  await (await import('./install.ts')).install(session, { version });
  return true;
}

export async function statusOnHost(session: Session): Promise<boolean> {
  if (!(await isAboutHost(session))) return false;
  await (await import('./status.ts')).status(session);
  return true;
}

/** True once nothing is left to do: a cluster that this host also knows is uninstalled next. */
export async function uninstallOnHost(session: Session): Promise<boolean> {
  if (!(await isAboutHost(session))) return false;
  return (await import('./uninstall.ts')).uninstall(session);
}
