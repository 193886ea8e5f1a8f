import { join } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { exists } from '../../host/files.ts';
import { isRoot, ROOT_STATE } from '../../host/paths.ts';
import { KEPT_FOLDER, listKept } from '../../kept-data/kept-store.ts';
import { kubeconfigFiles, mergeKubeconfigs } from '../../kube/kubeconfig.ts';
import type { Target } from '../../target/target.ts';
import { requireRoot } from '../elevate.ts';
import { fold } from '../output/streams.ts';
import { askYesOrNo } from '../prompts.ts';
import type { Session } from '../session.ts';
import { CURRENT_CONTEXT, type Located, locate, locateOfType, theOnly } from '../target/locate.ts';
import { openTarget } from '../target/target.ts';

/** The cluster that this host already has, or else the one that suits it. `changes` says whether root will be needed. */
export async function chooseTarget(session: Session, { changes }: { changes: boolean }): Promise<Target> {
  let located = (await locate(session.settings)) ?? (await whereDataWaits(session));
  let facts: HostFacts | undefined;
  if (!located) {
    const { gatherFacts } = await import('../../host/facts/gather.ts');
    facts = await gatherFacts(session.settings);
    located = (await offerCurrentContext(session, facts, changes)) ?? (await chooseForHost(session, facts));
  }
  if (located.type === 'k3s' && changes && !isRoot() && process.platform === 'linux') {
    await requireRoot(session, 'k3s needs root', { clusterType: 'k3s' });
  }
  return openTarget(session, located, facts);
}

/** Kept data goes back only into the same kind of cluster, under the same name. */
async function whereDataWaits({ settings }: Session): Promise<Located | undefined> {
  if (settings.fresh) return undefined;
  if (await exists(join(ROOT_STATE, KEPT_FOLDER, 'k3s.json'))) return { type: 'k3s', name: 'k3s' };
  return theOnly((await listKept()).filter(({ reattach }) => reattach).map(({ cluster }) => cluster as Located));
}

/** It may well be production, so it is never taken unasked. */
async function offerCurrentContext(
  session: Session,
  { user }: HostFacts,
  changes: boolean,
): Promise<Located | undefined> {
  const context = (await mergeKubeconfigs(kubeconfigFiles(user.home)).catch(() => undefined))?.currentContext;
  if (!context) return undefined;
  if (changes && session.interactive && !session.settings.yes) {
    const question = `Use the cluster of your kubectl context ${context}, and make no new one?`;
    return (await askYesOrNo(question, false, session.signal)) ? CURRENT_CONTEXT : undefined;
  }
  session.note(`Your kubectl context ${context} is left alone. To use that cluster, give --cluster-type existing.`);
  return undefined;
}

async function chooseForHost(session: Session, facts: HostFacts): Promise<Located> {
  const { chooseDistro } = await import('../../distros/choose.ts');
  const { choice, candidates } = chooseDistro(facts, session.settings);
  const [suited] = candidates;
  if (!choice && suited && session.command === 'check') {
    session.note(`No kind of cluster can run here as it is. Checking for ${suited.type}, which suits this host best.`);
    return locateOfType(suited.type, session.settings);
  }
  if (!choice) {
    throw new SlipwayError('no-distribution', 'No kind of cluster can run on this host as it is.', {
      evidence: candidates.map(({ type, reasons }) => `${type}: ${reasons.join(' ')}`).join('\n'),
      fix: 'Run `slipway check` for the fixes, or deploy to a cluster elsewhere with --cluster-type existing.',
    });
  }
  session.note(fold('stderr', `Chose ${choice.type}. ${choice.reasons.join(' ')}`, 0));
  return locateOfType(choice.type, session.settings);
}
