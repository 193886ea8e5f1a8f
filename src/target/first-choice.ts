// Chooses the cluster for an install on a host that has no record of any cluster.

import type { Caller } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { kubeconfigFiles, mergeKubeconfigs } from '../kube/kubeconfig.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import { type ClusterRef, FROM_KUBECONFIG } from './select.ts';

/** The current context may be a production cluster, so Slipway never uses it without asking. */
export async function offerCurrentContext(
  { prompts, settings, note }: Caller,
  { user }: HostFacts,
  changes: boolean,
): Promise<ClusterRef | undefined> {
  const context = (await mergeKubeconfigs(kubeconfigFiles(user.home)).catch(() => undefined))?.currentContext;
  if (!context) return undefined;
  if (changes && prompts && !settings.yes) {
    const question = `Use the cluster of your kubectl context ${context} instead of creating a new one?`;
    return (await prompts.yesOrNo(question, false)) ? FROM_KUBECONFIG : undefined;
  }
  note(`Your kubectl context ${context} is not used. To use that cluster, pass --cluster-type existing.`);
  return undefined;
}

export async function chooseType({ settings, note }: Caller, facts: HostFacts, isCheck: boolean): Promise<DistroType> {
  const { choice, candidates } = (await import('../distros/choose.ts')).chooseDistro(facts, settings);
  if (choice) {
    note(`Chose ${choice.type}. ${choice.reasons.join(' ')}`);
    return choice.type;
  }
  const [suited] = candidates;
  if (suited && isCheck) {
    note(
      `No cluster type can run on this host in its current state. Checking for ${suited.type}, which suits this host best.`,
    );
    return suited.type;
  }
  throw new SlipwayError('no-distribution', 'No cluster type can run on this host in its current state.', {
    evidence: candidates.map(({ type, reasons }) => `${type}: ${reasons.join(' ')}`).join('\n'),
    fix: 'Run `slipway check` for the fixes, or deploy to a cluster elsewhere with --cluster-type existing.',
  });
}
