import { isDeepStrictEqual } from 'node:util';
import { wantsMonitoring } from '../../addons/plan.ts';
import type { StepResult } from '../../engine/step.ts';
import { nameOf } from '../../settings/setting.ts';
import { keysOf, SETTINGS } from '../../settings/table.ts';
import { describeCluster, type Target } from '../../target/target.ts';
import { describeResult } from '../output/progress.ts';
import { table } from '../output/text.ts';

const onOrOff = (value: boolean): string => (value ? 'on' : 'off');

export function describeSettings(target: Target): string {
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
    ['Mirror', settings.mirror],
    ['Registry', settings.registryMirror],
  ];
  return `Settings\n${table(rows.filter((row): row is [string, string] => !!row[1]))}`;
}

export function describePlan(steps: StepResult[]): string {
  return `Plan\n${steps
    .filter(({ outcome }) => outcome === 'planned')
    .map((step) => `  ${describeResult(step)}`)
    .join('\n')}`;
}

/** The settings that this run changes, or undefined if there are none. */
export function describeChanges({ settings, previous }: Pick<Target, 'settings' | 'previous'>): string | undefined {
  const rows = keysOf(SETTINGS)
    .filter((key) => previous[key] !== undefined && !isDeepStrictEqual(previous[key], settings[key]))
    .map((key) => [
      nameOf(key, SETTINGS[key]),
      SETTINGS[key].secret ? 'changed' : `${previous[key]} -> ${settings[key] ?? 'unset'}`,
    ]);
  return rows.length > 0 ? `Changed since the last run\n${table(rows)}` : undefined;
}
