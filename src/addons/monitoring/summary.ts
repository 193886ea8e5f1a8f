import { readAgent, reportsMonitoring } from '../../agent/live.ts';
import { valueAt } from '../../engine/values.ts';
import { commandLine } from '../../host/exec.ts';
import type { Kube } from '../../kube/client.ts';
import { findRelease, manifestOf, valuesOf } from '../../kube/helm/release.ts';
import type { Settings } from '../../settings/table.ts';
import { ENDPOINTS, STACK } from './names.ts';
import { monitoringClaims } from './storage.ts';
import { findService, queryTargets } from './verify.ts';

/** 80 columns, less the backslash that continues a line. */
const COMMAND_WIDTH = 78;

/** A command, continued on further lines between its pieces where it is too long for one. */
function pasteable([first, ...rest]: string[]): string {
  const lines = [`  ${first}`];
  for (const piece of rest) {
    const longer = `${lines.at(-1)} ${piece}`;
    if (longer.length > COMMAND_WIDTH) lines.push(`    ${piece}`);
    else lines[lines.length - 1] = longer;
  }
  return lines.join(' \\\n');
}

/** What an install ends with: how to open Grafana, or that volumes have outlived monitoring. */
export async function monitoringSummary(kube: Kube, program: string, settings: Settings): Promise<string[]> {
  const namespace = settings.monitoringNamespace;
  const kubectl = (...rest: string[]): string => pasteable([program, commandLine(['-n', namespace]), ...rest]);
  const [release, claims] = await Promise.all([
    findRelease(kube, { name: STACK, namespace }),
    monitoringClaims(kube, namespace),
  ]);
  if (!release) {
    if (claims.length === 0) return [];
    return [`Monitoring is off. Its volumes are kept, and --monitoring uses them again:\n${kubectl('get pvc')}`];
  }
  if (!release.scope) return [];

  const objects = manifestOf(release);
  const targets = await queryTargets(kube, objects);
  const lines = [];
  if (targets) {
    const state =
      'live' in targets
        ? `Prometheus has ${targets.live} live target${targets.live === 1 ? '' : 's'}`
        : targets.problem;
    lines.push(`Monitoring is in ${namespace}. ${state}.`);
  }
  const grafana = findService(objects, ENDPOINTS.grafana.service);
  if (grafana) {
    const admin = valueAt(valuesOf(release), 'grafana', 'admin') as { existingSecret?: string; passwordKey?: string };
    const [secret, key] = [admin?.existingSecret || grafana.name, admin?.passwordKey];
    lines.push(
      `Open Grafana at http://localhost:3000 after:\n${kubectl('port-forward', `svc/${grafana.name} 3000:${grafana.port}`)}`,
      `Log in as admin, with the password from:\n${kubectl(`get secret ${secret}`, `-o jsonpath='{.data.${key}}' | base64 -d`)}`,
    );
  }
  if (settings.agent && !settings.autoInstall) lines.push(await whatPipeOpsGets(kube, settings));
  return lines;
}

async function whatPipeOpsGets(kube: Kube, { namespace }: Settings): Promise<string> {
  return reportsMonitoring(await readAgent(kube, namespace))
    ? "The agent gives PipeOps these addresses, but not Grafana's password."
    : 'PipeOps is not told of this monitoring, so its dashboard has no metrics or logs from it.';
}
