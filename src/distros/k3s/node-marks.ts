// The kubelet sets a Node's labels and taints only when it registers, so later changes must use the API.

import { pollUntil } from '../../engine/async.ts';
import { type Finding, warn } from '../../engine/findings.ts';
import { doneIf, type Step } from '../../engine/plan.ts';
import { commandLine } from '../../host/exec.ts';
import { inFamily, listOf } from '../../host/facts/families.ts';
import { Kube, unlessStatus } from '../../kube/client.ts';
import { NODES, type Node } from '../../kube/objects.ts';
import type { Overrides } from '../../settings/resolve.ts';
import type { LocalCluster } from '../distro.ts';
import { identityOf } from './drop-in.ts';
import { sourcedOptions } from './in-force.ts';
import { ownNode } from './join/membership.ts';
import { ADMIN_KUBECONFIG, DROP_IN } from './layout.ts';
import { isSameNetwork } from './network-options.ts';

const KINDS = [
  { verb: 'label', option: 'node-label', key: 'nodeLabel' },
  { verb: 'taint', option: 'node-taint', key: 'nodeTaint' },
] as const;

type MarkChanges = Record<'label' | 'taint', { set: string[]; drop: string[] }>;

const taintText = ({ key, value, effect }: { key?: string; value?: string; effect?: string }): string =>
  `${key}${value ? `=${value}` : ''}:${effect}`;

/** A label or taint that the user removed from the Node by hand is not added again until its setting changes. */
export function markChanges(node: Node, wanted: Overrides, earlier: Overrides): MarkChanges {
  const live = {
    label: Object.entries(node.metadata.labels ?? {}).map(([key, value]) => `${key}=${value}`),
    taint: (node.spec?.taints ?? []).map(taintText),
  };
  const changes = KINDS.map(({ verb, option, key }) => {
    const tidy = (list: string[] = []): string[] => list.map((item) => item.replace('=:', ':'));
    const [now, before] = [tidy(wanted[key]), tidy(earlier[key])];
    const has = (list: string[], item: string): boolean =>
      list.some((each) => identityOf(option, each) === identityOf(option, item));
    const set = now.filter((item) => !live[verb].includes(item) && (!before.includes(item) || has(live[verb], item)));
    const drop = before.filter((item) => live[verb].includes(item) && !has(now, item));
    return [verb, { set, drop: drop.map((item) => identityOf(option, item)) }];
  });
  return Object.fromEntries(changes);
}

const hasAny = (changes: MarkChanges): boolean =>
  Object.values(changes).some(({ set, drop }) => set.length + drop.length > 0);

const FLANNEL_ADDRESSES = [
  ['IPv4', 'flannel.alpha.coreos.com/public-ip'],
  ['IPv6', 'flannel.alpha.coreos.com/public-ipv6'],
] as const;

/** k3s never removes these annotations, so other nodes would continue to send pod traffic to the former address. */
export function withoutExternalAddress(node: Node, former: string | undefined): Record<string, string | null> {
  const live = node.metadata.annotations ?? {};
  const isFormer = (key: string): boolean =>
    listOf(live[key]).some((one) => listOf(former).some((other) => isSameNetwork(one, other)));
  const changes: Record<string, string | null> = isFormer('k3s.io/external-ip') ? { 'k3s.io/external-ip': null } : {};
  for (const [family, key] of FLANNEL_ADDRESSES) {
    if (!isFormer(`${key}-overwrite`)) continue;
    changes[`${key}-overwrite`] = null;
    // Flannel writes this annotation only at startup.
    const own = inFamily(live['k3s.io/internal-ip'], family);
    if (own) changes[key] = own;
  }
  return changes;
}

/** Returns the saved external address if this run removes it from the node. */
function formerAddress({ settings, receipt }: LocalCluster): string | undefined {
  const former = (receipt.settings as Overrides).nodeExternalIp;
  if (!former || settings.nodeExternalIp) return undefined;
  const inForce = sourcedOptions().get('node-external-ip') ?? [];
  return inForce.every(({ source }) => source === DROP_IN) ? former : undefined;
}

/** Returns the saved labels and taints, except those that the user's own files also set. */
function earlierMarks({ receipt }: LocalCluster): Overrides {
  const options = sourcedOptions();
  const earlier = receipt.settings as Overrides;
  const isTheirs = (option: string, item: string): boolean =>
    !!options.get(option)?.some(({ value, source }) => value === item && !/-slipway\.yaml$/.test(source));
  return Object.fromEntries(
    KINDS.map(({ option, key }) => [key, earlier[key]?.filter((item) => !isTheirs(option, item))]),
  );
}

const hasMarks = (site: LocalCluster): boolean =>
  KINDS.some(({ key }) => site.settings[key]?.length || (site.receipt.settings as Overrides)[key]?.length);

/** Updates the Node of a server that has already registered. The step must run before the new settings are saved. */
export function marksStep(site: LocalCluster): Step | undefined {
  const former = formerAddress(site);
  if (!hasMarks(site) && !former) return undefined;
  const earlier = earlierMarks(site);
  const look = async (signal: AbortSignal) => {
    const kube = (await Kube.connect({ files: [ADMIN_KUBECONFIG] })).until(signal);
    const node = await kube.get(NODES, site.settings.nodeName ?? '');
    if (!node) return undefined;
    const [changes, annotations] = [markChanges(node, site.settings, earlier), withoutExternalAddress(node, former)];
    return hasAny(changes) || Object.keys(annotations).length > 0 ? { kube, node, changes, annotations } : undefined;
  };
  const patch = async (signal: AbortSignal): Promise<boolean> => {
    const found = await look(signal);
    if (!found) return true;
    const { kube, node, changes, annotations } = found;
    const labels = [
      ...changes.label.drop.map((key) => [key, null]),
      ...changes.label.set.map((each) => each.split('=')),
    ];
    const replaced = [...changes.taint.drop, ...changes.taint.set.map((each) => identityOf('node-taint', each))];
    const taints = [
      ...(node.spec?.taints ?? []).filter((each) => !replaced.includes(identityOf('node-taint', taintText(each)))),
      ...changes.taint.set.map((each) => ({
        .../^(?<key>[^=:]+)(=(?<value>[^:]*))?:(?<effect>.+)$/.exec(each)?.groups,
      })),
    ];
    // The patch replaces the whole list of taints, so resourceVersion ensures that the list has not changed.
    const metadata = {
      labels: Object.fromEntries(labels),
      annotations,
      resourceVersion: node.metadata.resourceVersion,
    };
    return !!(await unlessStatus(409, kube.patch(node, { metadata, spec: { taints } })));
  };
  return {
    id: 'node.marks',
    title: former ? `Update the Node, and remove the address ${former}` : "Update the Node's labels and taints",
    inspect: async ({ signal }) => doneIf(!(await look(signal))),
    apply: async ({ signal }) => void (await pollUntil(() => patch(signal), signal)),
  };
}

/** A worker's credentials cannot change its labels and taints, so the user gets the commands to run on a server. */
export async function workerMarkFindings(site: LocalCluster, signal: AbortSignal): Promise<Finding[]> {
  const node = hasMarks(site) && (await ownNode('worker', site.settings, signal));
  const changes = typeof node === 'object' && markChanges(node, site.settings, earlierMarks(site));
  if (!changes || !hasAny(changes)) return [];
  const commands = Object.entries(changes).flatMap(([verb, { set, drop }]) => {
    const words = [...set, ...drop.map((each) => `${each}-`)];
    const argv = ['kubectl', verb, 'node', String(site.settings.nodeName), '--overwrite', ...words];
    return words.length > 0 ? `\`${commandLine(argv)}\`` : [];
  });
  const message = 'This Node has registered already, and a worker cannot change its labels and taints afterwards.';
  return [warn('node.marks', message, `On a server, run ${commands.join(' and ')}.`)];
}
