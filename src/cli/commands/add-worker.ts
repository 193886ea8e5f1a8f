import { SlipwayError } from '../../engine/errors.ts';
import { NODES } from '../../kube/resources.ts';
import type { ClusterType } from '../../settings/table/cluster.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import type { Session } from '../session.ts';
import { CURRENT_CONTEXT, locate } from '../target/locate.ts';
import { requireRunning } from '../target/running.ts';
import { openTarget } from '../target/target.ts';

const WHY_NOT: Partial<Record<ClusterType, { message: string; fix: string }>> = {
  kind: {
    message: "kind cannot add a node: it fixes a cluster's nodes when it makes the cluster.",
    fix: 'Run `slipway uninstall --uninstall-cluster --keep-data`, then `slipway install --cluster-type kind --workers N`.',
  },
  k3s: {
    message: 'A k3s worker is another machine, and is joined from there.',
    fix: 'Run `slipway cluster-info` on the server, and paste its join line into the new machine.',
  },
};
const ELSEWHERE = {
  message: 'Slipway knows no k3d or minikube cluster here to add a worker to.',
  fix: "Name one with --cluster-type, or add the node with your cluster's own tools.",
};

export async function run(session: Session): Promise<void> {
  const located = (await locate(session.settings)) ?? CURRENT_CONTEXT;
  // Settled before the cluster is opened, since for k3s that would ask for root only to refuse.
  const whyNot = located.type === 'existing' ? ELSEWHERE : WHY_NOT[located.type];
  const target = whyNot ? undefined : await openTarget(session, located);
  if (!target?.local?.distro.addWorker) {
    const { message, fix } = whyNot ?? ELSEWHERE;
    throw new SlipwayError('cannot-add-worker', message, { fix });
  }
  const { cluster, receipt, local } = target;
  requireRunning(local);

  await session.run(target.local.distro.addWorker(local.site), { receipt, cluster });
  if (session.settings.dryRun) return session.say(`\n${DRY_RUN_OVER}`);
  const nodes = (await (await cluster.kube(session.signal)).list(NODES)).map(({ metadata }) => metadata.name);
  session.result.nodes = nodes;
  session.say(`The new worker is Ready. The cluster's nodes are ${nodes.join(', ')}.`);
}
