// The labels and taints of the nodes, and the record of which of them came from a fleet file.

import { SlipwayError } from '../engine/errors.ts';
import { isWaived } from '../engine/findings.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import type { Node } from '../kube/objects.ts';
import { type FleetRecord, type RecordedHost, recordText } from './control.ts';
import type { FleetHost } from './file.ts';
import type { FleetApplyContext } from './host-steps.ts';
import { checkVolumes, newTaints, taintId, taintsOn, VOLUMES_CHECK, withoutNode } from './placement.ts';
import type { PlannedHost } from './plan.ts';

/** `lacksNodes` means that the hosts that should run the workloads failed to join. */
export async function labelAndRecord(shared: FleetApplyContext): Promise<{ record: FleetRecord; lacksNodes: boolean }> {
  const { run, plan, control } = shared;
  const { signal, warn } = run.caller;
  const [nodes, earlier] = await Promise.all([control.nodes(signal), control.readRecord(signal, warn)]);
  shared.nodes = nodes;
  const record = new Map(earlier);
  // A host that failed to join may have failed because another machine has its name.
  const joined = plan.hosts.filter(
    ({ host, name, isMember }) => nodes.has(name) && (isMember || !run.failures.has(host.id)),
  );
  const without = (hosts: PlannedHost[]): number => withoutNode(plan, hosts, { nodes, record: earlier }).length;
  const lacksNodes = !run.settings.dryRun && without(joined) > without(plan.hosts);
  await Promise.all(
    joined.map(async (planned) => {
      const { host, name } = planned;
      const node = nodes.get(name) as Node;
      if (lacksNodes && newTaints(planned, node).length > 0) return;
      const step = labelsAndTaintsStep(shared, planned, node, earlier.get(name));
      if (!step || (await run.attempt(host.id, step))) record.set(name, toRecordedHost(host));
    }),
  );
  await run.attempt(plan.primary.host.id, {
    id: 'fleet.record',
    title: "Record the fleet's hosts in the cluster",
    inspect: async () => doneIf(recordText(record) === recordText(earlier)),
    apply: (context) => control.writeRecord(record, context.signal),
  });
  return { record, lacksNodes };
}

function toRecordedHost({ role, ssh: { configFile: _local, ...ssh }, labels, taints }: FleetHost): RecordedHost {
  return { role, ssh, labels: Object.keys(labels), taints: taints.map(taintId) };
}

/**
 * Labels and taints are set through the API, because k3s applies its own options for them only when a node first
 * starts. Only labels and taints that an earlier fleet file set are ever removed.
 */
function labelsAndTaintsStep(
  { run, control }: FleetApplyContext,
  planned: PlannedHost,
  node: Node,
  earlier?: RecordedHost,
): Step | undefined {
  const { host } = planned;
  const labels = node.metadata.labels ?? {};
  const taints = taintsOn(node);
  const now = toRecordedHost(host);
  const dropped = (kind: 'labels' | 'taints', live: string[]): string[] =>
    (earlier?.[kind] ?? []).filter((id) => !now[kind].includes(id) && live.includes(id)).map((id) => `${id}-`);
  const label = [
    ...Object.entries(host.labels).flatMap(([key, value]) => (labels[key] === value ? [] : `${key}=${value}`)),
    ...dropped('labels', Object.keys(labels)),
  ];
  const taint = [
    ...host.taints.map((each) => each.replace('=:', ':')).filter((each) => !taints.includes(each)),
    ...dropped('taints', taints.map(taintId)),
  ];
  const changes = Object.entries({ label, taint }).filter(([, words]) => words.length > 0);
  if (changes.length === 0) return undefined;
  return {
    id: `marks.${host.id}`,
    title: `${host.id}: ${changes.map(([verb, words]) => `${verb} ${words.join(' ')}`).join(', ')}`,
    async apply({ signal }) {
      // The check is repeated here, because a stopped cluster could not be checked before the run.
      const [refusal] = isWaived(VOLUMES_CHECK, run.settings) ? [] : await checkVolumes(control, planned, node, signal);
      if (refusal) throw new SlipwayError('fleet-tainted-volumes', refusal.message, { fix: String(refusal.fix) });
      for (const [verb, words] of changes) {
        await control.kubectl([verb, '--overwrite', 'node', node.metadata.name, ...words], { signal });
      }
    },
  };
}
