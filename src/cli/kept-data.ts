import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { isRoot, ROOT_STATE } from '../host/paths.ts';
import { hasKeptData } from '../kept-data/in-cluster.ts';
import { KEPT_FOLDER, type KeptSet, listKept } from '../kept-data/kept-store.ts';
import type { Target } from '../target/target.ts';
import { Elevated, requireRoot } from './elevate.ts';
import type { Session } from './session.ts';
import { findTarget } from './target/target.ts';

/** The name under which data that was kept in a running cluster is listed. */
export const IN_CLUSTER = 'in-cluster';

/** This user's kept data. One who has none means root's, since that is where k3s's is. */
export async function keptOnHost(session: Session): Promise<KeptSet[]> {
  const sets = await listKept();
  const roots = isRoot() ? [] : await readdir(join(ROOT_STATE, KEPT_FOLDER)).catch(() => []);
  const [wanted] = session.operands;
  if (roots.length > 0 && (sets.length === 0 || roots.includes(`${wanted}.json`)))
    await requireRoot(session, "k3s's kept data belongs to root");
  if (roots.length > 0) session.note('root has kept data too: see `sudo slipway data list`.');
  return sets;
}

/** The cluster at hand, if an uninstall has left data in it. */
export async function clusterWithKeptData(session: Session): Promise<Target | undefined> {
  const target = await findTarget(session).catch((error) => {
    if (error instanceof Elevated || error.code === 'already-running') throw error;
  });
  return target?.apiReachable && (await hasKeptData(target.cluster)) ? target : undefined;
}
