import { readSchedule } from '../backup/schedule/saved.ts';
import { requireSchedulable } from '../backup/schedule/steps.ts';
import { expiredCertificate } from '../distros/k3s/certificates/dates.ts';
import { apiPortOf } from '../distros/k3s/in-force.ts';
import { isEnrolled, ownCaHash } from '../distros/k3s/join/membership.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { decidedOptions } from '../distros/k3s/own-settings.ts';
import { serviceState } from '../distros/k3s/service.ts';
import { openRecord } from '../distros/records.ts';
import type { Caller } from '../engine/caller.ts';
import { VERSION } from '../engine/version.ts';
import type { HostInspection } from '../fleet/remote.ts';
import { gatherFacts } from '../host/facts/gather.ts';
import { probe } from '../preflight/checks/online.ts';
import { layerSettings, readHostSettings, rememberedOnHost } from '../target/host-settings.ts';
import { hasK3s } from '../target/known.ts';
import type { Report } from './action.ts';

export async function run(caller: Caller): Promise<Report> {
  const { signal } = caller;
  await caller.requireRoot("k3s's files need root");
  // A command that was started on this host before the fleet took its lock may still be changing the host.
  await caller.lock();
  const { schedule } = caller.settings;
  if (schedule && schedule !== 'off') await requireSchedulable(schedule, signal);
  const role = installedRole();
  const receipt = await openRecord({ type: 'k3s', name: 'k3s', role });
  const onHost = await readHostSettings(caller, 'k3s', receipt);
  const held = rememberedOnHost(onHost);
  const settings = layerSettings(onHost);
  const facts = await gatherFacts(settings);
  const subject = {
    type: 'k3s',
    role: 'server',
    settings,
    facts,
    receipt,
    present: !!role,
    monitoring: false,
  } as const;
  // A server that did not join another server has its own cluster. With SQLite, it has no enrollment to check.
  const belongs = role && ((role === 'server' && !held.server) || (await isEnrolled(role, settings)));
  const configured = decidedOptions(settings);
  const expired = !!role && !!(await expiredCertificate(role, settings));
  const report: HostInspection = {
    slipway: VERSION,
    facts,
    probes: await probe(subject, signal),
    held,
    hasK3s: await hasK3s(),
    cluster: belongs ? await ownCaHash(settings) : undefined,
    running: !!role && !expired && (await serviceState(role, signal)).active,
    expired,
    hasKept: !!onHost.kept?.reattach,
    taints: configured.get('node-taint')?.map(({ value }) => value),
    apiPort: apiPortOf(configured),
    backsUpTo: (await readSchedule().catch(() => undefined))?.address,
  };
  return { json: { host: report }, text: [{ verbatim: JSON.stringify(report, null, 2) }] };
}
