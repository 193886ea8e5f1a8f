import { download } from '../download/download.ts';
import { k3sArtifacts } from '../download/k3s.ts';
import type { Activity } from '../engine/step.ts';
import type { Node } from '../kube/resources.ts';
import type { Control } from './control.ts';
import type { Payload } from './payloads.ts';
import type { FleetPlan, PlannedHost } from './plan.ts';
import { seedCache } from './remote-files.ts';
import type { FleetRun } from './run.ts';
import type { Survey } from './survey.ts';

export const DRAIN_WITHIN_MS = 300_000;

/** All that the steps of one `fleet apply` share. */
export interface Applying {
  run: FleetRun;
  plan: FleetPlan;
  survey: Survey;
  control: Control;
  /** As the cluster had them once its first server was up. */
  nodes: Map<string, Node>;
  /** Whether the hosts may apply the fixes that their checks offer. */
  mayFix: boolean;
  /** The titles of those fixes, by host. */
  fixes: Map<string, string[]>;
}

/** Gives a host Slipway and its files for good, and with `withK3s` the plan's k3s, which is downloaded only here. */
export async function equip(
  { run, plan, survey }: Applying,
  planned: PlannedHost,
  withK3s: boolean,
  activity: Activity,
): Promise<void> {
  const remote = survey.remoteOf(planned.host);
  await remote.activate(activity.signal);
  if (!withK3s || 'bundle' in run.given) return;
  const { binary, script } = k3sArtifacts(plan.version, planned.report.facts.arch);
  const downloads = new Map<string, Payload>();
  for (const artifact of [binary, script]) {
    const fetchIt = (): Promise<string> => download(artifact, run.settings, activity);
    downloads.set(artifact.url, await run.payloads.file(await run.payloads.once(artifact.url, fetchIt)));
  }
  await seedCache(remote.ssh, downloads, activity);
}
