import type { Step } from '../engine/step.ts';
import type { Node } from '../kube/resources.ts';
import type { Control } from './control.ts';
import type { FleetHost } from './file.ts';
import type { RecordedHost } from './record.ts';

/** What tells one taint from another: its key and its effect. */
const taintId = (taint: string): string => taint.replace(/=[^:]*:/, ':');

export function recordOf({ role, ssh: { configFile: _local, ...ssh }, labels, taints }: FleetHost): RecordedHost {
  return { role, ssh, labels: Object.keys(labels), taints: taints.map(taintId) };
}

/** As kubectl's arguments. Only what an earlier file set is ever taken off. */
function markChanges(host: FleetHost, node: Node, earlier?: RecordedHost): Record<'label' | 'taint', string[]> {
  const labels = node.metadata.labels ?? {};
  const taints = (node.spec?.taints ?? []).map(
    ({ key, value, effect }) => `${key}${value ? `=${value}` : ''}:${effect}`,
  );
  const now = recordOf(host);
  const dropped = (kind: 'labels' | 'taints', live: string[]): string[] =>
    (earlier?.[kind] ?? []).filter((id) => !now[kind].includes(id) && live.includes(id)).map((id) => `${id}-`);
  return {
    label: [
      ...Object.entries(host.labels).flatMap(([key, value]) => (labels[key] === value ? [] : `${key}=${value}`)),
      ...dropped('labels', Object.keys(labels)),
    ],
    taint: [
      ...host.taints.map((taint) => taint.replace('=:', ':')).filter((taint) => !taints.includes(taint)),
      ...dropped('taints', taints.map(taintId)),
    ],
  };
}

/** Through the API, since k3s reads its own options for these only at a node's first start. */
export function marksStep(control: Control, host: FleetHost, node: Node, earlier?: RecordedHost): Step | undefined {
  const changes = Object.entries(markChanges(host, node, earlier)).filter(([, words]) => words.length > 0);
  if (changes.length === 0) return undefined;
  return {
    id: `marks.${host.id}`,
    title: `${host.id}: ${changes.map(([verb, words]) => `${verb} ${words.join(' ')}`).join(', ')}`,
    inspect: async () => 'needed',
    async apply({ signal }) {
      for (const [verb, words] of changes) {
        await control.kubectl([verb, '--overwrite', 'node', node.metadata.name, ...words], { signal });
      }
    },
  };
}
