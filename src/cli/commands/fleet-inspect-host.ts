import { isEnrolled, ownCaHash } from '../../distros/k3s/join/membership.ts';
import { installedRole } from '../../distros/k3s/layout.ts';
import { serviceState } from '../../distros/k3s/service.ts';
import { openRecord } from '../../distros/records.ts';
import { VERSION } from '../../engine/version.ts';
import type { HostInspection } from '../../fleet/remote.ts';
import { gatherFacts } from '../../host/facts/gather.ts';
import { probe } from '../../preflight/probes.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import { requireRoot } from '../elevate.ts';
import type { Session } from '../session.ts';
import { heldByHost } from '../target/held-by-host.ts';
import { hasK3s } from '../target/locate.ts';

export async function run(session: Session): Promise<void> {
  const { signal } = session;
  await requireRoot(session, "k3s's files need root");
  const role = installedRole();
  const receipt = await openRecord({ type: 'k3s', name: 'k3s', role });
  const { given, before, kept } = await heldByHost(session, 'k3s', receipt);
  const held = { ...kept?.settings, ...before };
  const settings = resolveSettings(given, held);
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
  // A server that keeps its data in SQLite was never enrolled anywhere.
  const belongs = role && ((role === 'server' && !held.server) || (await isEnrolled(role, settings)));
  const report: HostInspection = {
    slipway: VERSION,
    facts,
    probes: await probe(subject, signal),
    held,
    hasK3s: await hasK3s(),
    cluster: belongs ? await ownCaHash(settings) : undefined,
    running: !!role && (await serviceState(role, signal)).active,
    hasKept: !!kept?.set.reattach,
  };
  session.result.host = report;
  session.say(JSON.stringify(report, null, 2));
}
