// The output of an install: the settings before it starts, and afterwards what was verified and how to use the cluster.

import { isDeepStrictEqual } from 'node:util';
import { type AddonPlan, wantsMonitoring } from '../addons/plan.ts';
import { readAgent } from '../agent/live.ts';
import { describeRouting, routingMode } from '../agent/routing.ts';
import { wantsRenewal } from '../distros/k3s/certificates/upkeep.ts';
import { userEntries } from '../distros/user-kubeconfig.ts';
import { kubectlLine, usersKubectl } from '../distros/user-kubectl.ts';
import { resolveSettings, toRemember } from '../settings/resolve.ts';
import { nameOf } from '../settings/setting.ts';
import { keysOf, SETTINGS, type Settings } from '../settings/table.ts';
import { commandForTarget, describeCluster, type Target } from '../target/target.ts';
import { type NextCommand, type Report, statusCommand, type Text } from './action.ts';

const onOrOff = (value: boolean): string => (value ? 'on' : 'off');

export function describeSettings(target: Target): Text {
  const { settings, cluster, local } = target;
  const rows: [string, string | false | undefined][] = [
    ['Cluster', describeCluster(target)],
    ['Node', settings.nodeName && `${settings.nodeName} at ${settings.nodeIp}`],
    ['Ranges', local && `pods ${settings.podCidr}, Services ${settings.serviceCidr}`],
    ['Name', settings.agent && settings.clusterName],
    ['PipeOps API', settings.agent && settings.apiUrl],
    ['Agent', settings.agent && settings.agentImage],
    ['Ingress sync', settings.agent && onOrOff(settings.ingressSync)],
    ['Monitoring', onOrOff(wantsMonitoring(settings, cluster.capabilities))],
    ['Auto-renew', cluster.type === 'k3s' && onOrOff(wantsRenewal(settings, cluster.capabilities.ours))],
    ['Mirror', settings.mirror],
    ['Registry', settings.registryMirror],
  ];
  return { title: 'Settings', table: rows.filter((row): row is [string, string] => !!row[1]) };
}

export function describeChanges({ settings, previous }: Pick<Target, 'settings' | 'previous'>): Text {
  // After an earlier install, a saved setting without a previous value has been set for the first time.
  const saved = previous.agent === undefined ? {} : toRemember(settings, 'host');
  const before = resolveSettings({}, previous);
  const shown = (value: unknown): string => String(value ?? '') || 'unset';
  const table = keysOf(SETTINGS)
    .filter((key) => previous[key] !== undefined || key in saved)
    .filter((key) => !isDeepStrictEqual(previous[key] ?? before[key], settings[key]))
    .map((key) => {
      const name = nameOf(key, SETTINGS[key]);
      // A secret's flag takes a file, but the secret may have come from a variable.
      if (SETTINGS[key].secret) return [name.replace(/-file$/, ''), 'changed'];
      return [name, `${shown(previous[key] ?? before[key])} -> ${shown(settings[key])}`];
    });
  return table.length > 0 && { title: 'Changed since the last run', table };
}

export function describeRegistration({ verify, clusterName }: Settings): string {
  return verify ? `registered with PipeOps as ${clusterName}` : 'deployed, not registered: --no-verify is set';
}

export async function installReport(target: Target, addons: AddonPlan, signal: AbortSignal): Promise<Report> {
  const { cluster, settings, local, receipt } = target;
  const entry = local && userEntries(receipt).at(-1);
  const program = usersKubectl();
  const [agent, addonLines] = await Promise.all([agentReport(target, signal), addons.summary()]);
  const ports = settings.ingress === false ? undefined : local?.distro.ingressPorts?.(local.site);
  const hasContext = !local || !!entry;
  const access = entry ? { files: [entry.file], context: entry.context } : cluster.access;
  const setUp = hasContext && program ? await kubectlLine(program, access, cluster.type === 'k3s') : undefined;
  const command = (...words: string[]): string => commandForTarget(target, ...words);
  const nextCommands: (NextCommand | false)[] = [
    [hasContext && program && !setUp ? 'kubectl get nodes' : command('kubectl', 'get', 'nodes'), 'Use the cluster'],
    statusCommand(target),
    addons.monitors && [command('dashboard'), 'Open Grafana, and show its password'],
  ];
  return {
    json: { ...agent.json, ...(hasContext && { kubeconfig: entry, kubectl: { path: program, setUp } }) },
    text: [
      ...(agent.text ?? []),
      ...addonLines,
      ports && `Ingress: http://localhost:${ports.http} and https://localhost:${ports.https}`,
      hasContext &&
        !program &&
        'This machine has no kubectl, and none could be downloaded. `slipway kubectl` tries again.',
      !!setUp && `For plain \`kubectl\` to use the cluster, run:\n  ${setUp}`,
    ],
    nextCommands: nextCommands.filter((each) => !!each),
  };
}

async function agentReport(target: Target, signal: AbortSignal): Promise<Report> {
  const { cluster, settings } = target;
  const name = describeCluster(target);
  if (!settings.agent) return { text: [{ headline: `Ready: ${name}.` }] };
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
      `Routing is ${describeRouting(routing, settings.ingressSync)}.`,
    ],
  };
}
