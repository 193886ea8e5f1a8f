import pLimit from 'p-limit';
import { verifyNode } from '../../distros/k3s/join/verify-node.ts';
import { usageError } from '../../engine/errors.ts';
import type { Step } from '../../engine/step.ts';
import { NODES } from '../../kube/resources.ts';
import { suggest } from '../../settings/input.ts';
import { k3sApi } from '../join/invitation.ts';
import type { Session } from '../session.ts';

const SIDE_BY_SIDE = 32;

export async function run(session: Session): Promise<void> {
  const kube = await k3sApi(session);
  const all = await kube.list(NODES);
  const known = all.map(({ metadata }) => metadata.name);
  const asked = session.operands.map((name) => name.toLowerCase());
  const unknown = asked.find((name) => !known.includes(name));
  if (unknown) {
    throw usageError('bad-usage', `There is no node ${unknown}.${suggest(unknown, known)}`, 'See `kubectl get nodes`.');
  }

  const limit = pLimit(SIDE_BY_SIDE);
  const nodes = all.filter(({ metadata }) => asked.length === 0 || asked.includes(metadata.name));
  const steps = nodes.map(
    (node): Step => ({
      id: `verify.${node.metadata.name}`,
      title: `Look up a Service from a pod on ${node.metadata.name}`,
      inspect: async () => 'needed',
      apply: (context) => limit(() => verifyNode(kube.until(context.signal), node, context)),
    }),
  );
  await session.run(steps, { keepGoing: true });
  const where = nodes.length === 1 ? nodes[0]?.metadata.name : `all ${nodes.length} nodes`;
  if (!session.settings.dryRun) session.say(`Pods on ${where} reach cluster DNS, and their logs can be read.`);
}
