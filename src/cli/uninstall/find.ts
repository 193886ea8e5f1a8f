import { dirname } from 'node:path';
import { codeOf } from '../../engine/errors.ts';
import { invokingUser } from '../../host/facts/user.ts';
import { namesIn } from '../../host/files.ts';
import { clusterFolder } from '../../host/paths.ts';
import { kubeconfigFiles, mergeKubeconfigs } from '../../kube/kubeconfig.ts';
import type { Target } from '../../target/target.ts';
import type { Session } from '../session.ts';
import { CURRENT_CONTEXT, type Located, locate, theOnly } from '../target/locate.ts';
import { openTarget } from '../target/target.ts';

/** The cluster to uninstall from; undefined if there is no trace of one. */
export async function findInstallation(session: Session): Promise<Target | undefined> {
  const located = (await locate(session.settings)) ?? theOnly(await unrecorded());
  if (located) return openTarget(session, located);
  // Run twice, the same command must not move on from the cluster that it removed to whichever kubectl points at.
  if (session.settings.uninstallCluster) return undefined;
  try {
    return await openTarget(session, CURRENT_CONTEXT);
  } catch (error) {
    if (codeOf(error) === 'no-kubeconfig') return undefined;
    throw error;
  }
}

/** Container clusters whose receipt is lost, by the names that Slipway gave their folders and contexts. */
async function unrecorded(): Promise<Located[]> {
  const folders = await namesIn(dirname(clusterFolder('any')));
  const kubeconfig = await mergeKubeconfigs(kubeconfigFiles(invokingUser().home)).catch(() => undefined);
  const contexts = kubeconfig?.contexts.flatMap(({ name }) => /^slipway-(.+)$/.exec(name)?.[1] ?? []) ?? [];
  return [...new Set([...folders, ...contexts])].flatMap((key) => {
    const [, type, name] = /^(k3d|kind|minikube)-(.+)$/.exec(key) ?? [];
    return type && name ? [{ type, name } as Located] : [];
  });
}
