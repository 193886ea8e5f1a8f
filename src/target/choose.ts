// The target of an install, which alone may be a cluster that does not exist yet.
import type { Caller } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { kubeconfigFiles, mergeKubeconfigs } from '../kube/kubeconfig.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import { locate, whereDataWaits } from './known.ts';
import { openTarget } from './open.ts';
import { type ClusterRef, FROM_KUBECONFIG, selectOfType } from './select.ts';
import type { Target } from './target.ts';

/** The cluster that this host already has, or else the one that suits it. A check goes on where none can run. */
export async function chooseTarget(caller: Caller, purpose: { changes: boolean; isCheck?: boolean }): Promise<Target> {
  const { settings } = caller;
  let ref = (await locate(settings)) ?? (settings.fresh ? undefined : await whereDataWaits());
  let facts: HostFacts | undefined;
  if (!ref) {
    facts = await (await import('../host/facts/gather.ts')).gatherFacts(settings);
    ref =
      (await offerCurrentContext(caller, facts, purpose.changes)) ??
      selectOfType(await chooseType(caller, facts, !!purpose.isCheck), settings, []);
  }
  if (ref.type === 'k3s' && purpose.changes && process.platform === 'linux')
    await caller.requireRoot('k3s needs root', { clusterType: 'k3s' });
  return openTarget(caller, ref, { facts, forInstall: true });
}

/** It may well be production, so it is never taken unasked. */
async function offerCurrentContext(
  { prompts, settings, note }: Caller,
  { user }: HostFacts,
  changes: boolean,
): Promise<ClusterRef | undefined> {
  const context = (await mergeKubeconfigs(kubeconfigFiles(user.home)).catch(() => undefined))?.currentContext;
  if (!context) return undefined;
  if (changes && prompts && !settings.yes) {
    const question = `Use the cluster of your kubectl context ${context}, and make no new one?`;
    return (await prompts.yesOrNo(question, false)) ? FROM_KUBECONFIG : undefined;
  }
  note(`Your kubectl context ${context} is left alone. To use that cluster, give --cluster-type existing.`);
  return undefined;
}

async function chooseType({ settings, note }: Caller, facts: HostFacts, isCheck: boolean): Promise<DistroType> {
  const { choice, candidates } = (await import('../distros/choose.ts')).chooseDistro(facts, settings);
  if (choice) {
    note(`Chose ${choice.type}. ${choice.reasons.join(' ')}`);
    return choice.type;
  }
  const [suited] = candidates;
  if (suited && isCheck) {
    note(`No kind of cluster can run here as it is. Checking for ${suited.type}, which suits this host best.`);
    return suited.type;
  }
  throw new SlipwayError('no-distribution', 'No kind of cluster can run on this host as it is.', {
    evidence: candidates.map(({ type, reasons }) => `${type}: ${reasons.join(' ')}`).join('\n'),
    fix: 'Run `slipway check` for the fixes, or deploy to a cluster elsewhere with --cluster-type existing.',
  });
}
