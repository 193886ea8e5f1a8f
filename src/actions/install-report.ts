// The output of an install: the settings before it starts, and afterwards what was verified and how to use the cluster.

import { isDeepStrictEqual } from 'node:util';
import { type AddonPlan, wantsMonitoring } from '../addons/plan.ts';
import { readAgent } from '../agent/live.ts';
import { describeRouting, routingMode } from '../agent/routing.ts';
import { wantsRenewal } from '../distros/k3s/certificates/upkeep.ts';
import { userEntries } from '../distros/user-kubeconfig.ts';
import { isOnPath, kubectlLine, usersKubectl } from '../distros/user-kubectl.ts';
import { commandLine } from '../host/exec.ts';
import { nameOf } from '../settings/setting.ts';
import { keysOf, SETTINGS, type Settings } from '../settings/table.ts';
import { commandFor } from '../target/select.ts';
import { describeCluster, type Target } from '../target/target.ts';
import type { Report, Text } from './action.ts';

const onOrOff = (value: boolean): string => (value ? 'on' : 'off');

export function describeSettings(target: Target): Text {
  const { settings, cluster, local } = target;
  const rows: [string, string | false | undefined][] = [
    ['Cluster', describeCluster(target)],
    ['Node', settings.nodeName && `${settings.nodeName} at ${settings.nodeIp}`],
    ['Ranges', local && `pods ${settings.podCidr}, Services ${settings.serviceCidr}`],
    ['Name', settings.agent && settings.clusterName],
    ['PipeOps API', settings.agent && settings.apiUrl],
    ['Agent', settings.agent ? settings.agentImage : 'none'],
    ['Ingress sync', settings.agent && onOrOff(settings.ingressSync)],
    ['Monitoring', onOrOff(wantsMonitoring(settings, cluster.capabilities))],
    ['Auto-renew', cluster.type === 'k3s' && onOrOff(wantsRenewal(settings, cluster.capabilities.ours))],
    ['Mirror', settings.mirror],
    ['Registry', settings.registryMirror],
  ];
  return { title: 'Settings', table: rows.filter((row): row is [string, string] => !!row[1]) };
}

export function describeChanges({ settings, previous }: Pick<Target, 'settings' | 'previous'>): Text {
  const table = keysOf(SETTINGS)
    .filter((key) => previous[key] !== undefined && !isDeepStrictEqual(previous[key], settings[key]))
    .map((key) => [
      nameOf(key, SETTINGS[key]),
      SETTINGS[key].secret ? 'changed' : `${previous[key]} -> ${String(settings[key] ?? '') || 'unset'}`,
    ]);
  return table.length > 0 && { title: 'Changed since the last run', table };
}

export function describeRegistration({ verify, clusterName }: Settings): string {
  return verify ? `registered with PipeOps as ${clusterName}` : 'deployed, not registered: --no-verify is set';
}

export async function installReport(target: Target, addons: AddonPlan, signal: AbortSignal): Promise<Report> {
  const { cluster, settings, local, receipt } = target;
  const entry = local && userEntries(receipt).at(-1);
  const program = usersKubectl();
  // The current context may be another cluster.
  const file = entry?.file ?? (local ? cluster.access.files[0] : settings.kubeconfig);
  const context = entry?.context ?? cluster.access.context;
  const kubectl = commandLine([
    program && !isOnPath(program) ? program : 'kubectl',
    ...(file ? ['--kubeconfig', file] : []),
    ...(context ? ['--context', context] : []),
  ]);
  const [agent, addonLines] = await Promise.all([agentReport(target, signal), addons.summary(kubectl)]);
  const ports = settings.ingress === false ? undefined : local?.distro.ingressPorts?.(local.site);
  const text: Text[] = [
    ...(agent.text ?? []),
    ...addonLines.map((verbatim) => ({ verbatim })),
    ports && `Ingress: http://localhost:${ports.http} and https://localhost:${ports.https}`,
  ];
  // A command that names its context works without an install record on this machine.
  const ours = commandFor(
    local ? receipt.cluster : { ...receipt.cluster, context, kubeconfig: cluster.access.files },
    ['kubectl', 'get', 'nodes'],
    local?.isOneOfSeveral,
  );
  if (local && !entry) return { json: agent.json, text: [...text, `\nUse the cluster:\n  ${ours}`] };

  const access = entry ? { files: [entry.file], context } : cluster.access;
  const setUp = program && (await kubectlLine(program, access, cluster.type === 'k3s'));
  return {
    json: { ...agent.json, kubeconfig: entry, kubectl: { path: program, setUp } },
    text: [
      ...text,
      !program && '\nThis machine has no kubectl, and none could be downloaded. `slipway kubectl` tries again.',
      `\nUse the cluster:\n  ${program && !setUp ? 'kubectl get nodes' : ours}`,
      !!setUp && `For plain \`kubectl\` to use it, run:\n  ${setUp}`,
    ],
  };
}

async function agentReport(target: Target, signal: AbortSignal): Promise<Report> {
  const { cluster, settings } = target;
  const name = describeCluster(target);
  if (!settings.agent) return { text: [{ headline: `Ready: ${name}, with no PipeOps agent; --agent adds it.` }] };
  const kube = await cluster.kube(signal);
  const [{ state }, routing] = await Promise.all([
    readAgent(kube, settings.namespace),
    routingMode(kube, cluster.capabilities),
  ]);
  const clusterId = settings.verify ? state?.data?.cluster_id : undefined;
  return {
    json: { agent: { registered: settings.verify, clusterId, namespace: settings.namespace }, routing },
    text: [
      { headline: `The agent on ${name} is ${describeRegistration(settings)}.` },
      !!clusterId && `Cluster ID: ${clusterId}`,
      `Routing: ${describeRouting(routing, settings.ingressSync)}`,
    ],
  };
}
