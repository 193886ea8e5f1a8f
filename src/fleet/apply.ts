import { messageOf } from '../engine/errors.ts';
import { doneIf } from '../engine/step.ts';
import {
  type FleetApplyContext,
  joinStep,
  labelsAndTaintsStep,
  primaryStep,
  revokeTokens,
  toRecordedHost,
} from './host-steps.ts';
import type { PlannedHost } from './plan.ts';
import { prune } from './prune.ts';
import { type FleetRecord, recordText } from './record.ts';
import { upgradeFleet } from './upgrade.ts';

/** Makes the hosts what the plan says. What fails is noted in the run. */
export async function applyFleet(shared: FleetApplyContext): Promise<void> {
  const { run, plan, control } = shared;
  const { signal, warn } = run.caller;
  const install = (): Promise<boolean> => run.attempt(plan.primary.host.id, primaryStep(shared));
  const installsFirst = othersWaitForInstall(shared);
  const missed = shared.missed.find(({ host }) => host.role === 'server')?.host.id;
  const others = plan.hosts.filter((planned) => planned !== plan.primary);
  const servers = others.filter(({ host }) => host.role === 'server');
  const join = (planned: PlannedHost): Promise<boolean> => run.attempt(planned.host.id, joinStep(shared, planned));
  const { isMember, report } = plan.primary;
  if (installsFirst && isMember && report.running && (report.held.server || report.held.clusterInit)) {
    const away = missed ?? (await applyServers(servers.filter(isStopped), false, join));
    if (away)
      return warn(`Nothing more is changed until ${away} is back, since a new address restarts the other servers.`);
  }
  if (installsFirst && !(await install())) return;
  const hasApi = !run.settings.dryRun || plan.primary.report.running;
  try {
    if (hasApi) shared.nodes = await control.nodes(signal);
    if (!(await upgradeFleet(shared))) return;

    const failed = await applyServers(servers, !!missed, join);
    const workers = others.filter(({ host }) => host.role === 'worker');
    await Promise.all(workers.map(join));
    if (hasApi) await prune(shared, await labelAndRecord(shared));
    const away = failed ?? missed;
    if (away) warn(`The running servers, the agent and monitoring get no further change until ${away} is back.`);
    else if (!installsFirst) await install();
  } finally {
    if (!run.settings.dryRun) {
      await revokeTokens(shared).catch((error) =>
        warn(`The join token was not revoked, and will expire: ${messageOf(error)}`),
      );
    }
  }
}

const isStopped = ({ isMember, report }: PlannedHost): boolean => isMember && !report.running;

/**
 * One at a time, as etcd takes new members. A changed setting restarts a server, so no running member is touched
 * while another is away, and the stopped ones go first. Returns the member at which it stopped, if one failed.
 */
export async function applyServers(
  servers: PlannedHost[],
  oneIsMissed: boolean,
  attempt: (server: PlannedHost) => Promise<boolean>,
): Promise<string | undefined> {
  const rest = servers.filter((server) => !isStopped(server) && !(server.isMember && oneIsMissed));
  for (const server of [...servers.filter(isStopped), ...rest]) {
    if (!(await attempt(server)) && server.isMember) return server.host.id;
  }
  return undefined;
}

/** Otherwise it goes last: an agent that is stuck on a dead node must not keep that node from being replaced. */
function othersWaitForInstall({ run: { fleet, caller }, plan }: FleetApplyContext): boolean {
  const { isMember, report } = plan.primary;
  const { server, clusterInit, publicAddress } = report.held;
  const needsEtcd = fleet.hosts[1]?.role === 'server' && !server && !clusterInit;
  return (
    !isMember || !report.running || needsEtcd || (caller.overrides.publicAddress ?? publicAddress) !== publicAddress
  );
}

async function labelAndRecord(shared: FleetApplyContext): Promise<FleetRecord> {
  const { run, plan, control } = shared;
  const { signal, warn } = run.caller;
  const [nodes, earlier] = await Promise.all([control.nodes(signal), control.readRecord(signal, warn)]);
  shared.nodes = nodes;
  const record = new Map(earlier);
  await Promise.all(
    plan.hosts.map(async ({ host, name, isMember }) => {
      const node = nodes.get(name);
      // A host that failed to join may have failed because another machine has its name.
      if (!node || (!isMember && run.failures.has(host.id))) return;
      const step = labelsAndTaintsStep(control, host, node, earlier.get(name));
      if (!step || (await run.attempt(host.id, step))) record.set(name, toRecordedHost(host));
    }),
  );
  await run.attempt(plan.primary.host.id, {
    id: 'fleet.record',
    title: "Record the fleet's hosts in the cluster",
    inspect: async () => doneIf(recordText(record) === recordText(earlier)),
    apply: (context) => control.writeRecord(record, context.signal),
  });
  return record;
}
