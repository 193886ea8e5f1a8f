import { messageOf } from '../engine/errors.ts';
import { doneIf } from '../engine/step.ts';
import { listed } from '../preflight/check.ts';
import type { Applying } from './applying.ts';
import { hostId } from './file.ts';
import { joinStep, primaryStep, revokeTokens } from './joining.ts';
import { marksStep, recordOf } from './marks.ts';
import { droppedHosts, pruneStep } from './prune.ts';
import { type FleetRecord, recordText } from './record.ts';
import type { Answer } from './remote.ts';
import { upgradeFleet } from './upgrade.ts';

/** Makes the hosts what the plan says. What fails is noted in the run. Returns what the first server's install said. */
export async function applyFleet(applying: Applying): Promise<Answer | undefined> {
  const { run, plan, control } = applying;
  const { signal, warn } = run.driver.activity;
  let installed: Answer | undefined;
  const install = (): Promise<boolean> =>
    run.attempt(
      plan.primary.host.id,
      primaryStep(applying, (answer) => {
        installed = answer;
      }),
    );
  const installsFirst = othersWaitForInstall(applying);
  if (installsFirst && !(await install())) return undefined;
  const hasApi = !run.settings.dryRun || plan.primary.report.running;
  try {
    if (hasApi) applying.nodes = await control.nodes(signal);
    if (!(await upgradeFleet(applying))) return installed;

    const others = plan.hosts.filter((planned) => planned !== plan.primary);
    // etcd takes one new member at a time.
    for (const server of others.filter(({ host }) => host.role === 'server')) {
      await run.attempt(server.host.id, joinStep(applying, server));
    }
    const workers = others.filter(({ host }) => host.role === 'worker');
    await Promise.all(workers.map((worker) => run.attempt(worker.host.id, joinStep(applying, worker))));
    if (hasApi) await prune(applying, await markAndRecord(applying));
    if (installsFirst) return installed;
    if (applying.survey.missed.some(({ host }) => host.role === 'server')) {
      warn('The agent and monitoring are left as they are while a server cannot be reached.');
    } else await install();
    return installed;
  } finally {
    if (!run.settings.dryRun) {
      await revokeTokens(applying).catch((error) =>
        warn(`The join token was not revoked, and will expire: ${messageOf(error)}`),
      );
    }
  }
}

/** Otherwise it goes last: an agent that is stuck on a dead node must not keep that node from being replaced. */
function othersWaitForInstall({ run: { fleet, given }, plan }: Applying): boolean {
  const { isMember, report } = plan.primary;
  const { server, clusterInit, publicAddress } = report.held;
  const needsEtcd = fleet.hosts[1]?.role === 'server' && !server && !clusterInit;
  return !isMember || !report.running || needsEtcd || (given.publicAddress ?? publicAddress) !== publicAddress;
}

async function markAndRecord(applying: Applying): Promise<FleetRecord> {
  const { run, plan, control } = applying;
  const { signal } = run.driver.activity;
  const [nodes, earlier] = await Promise.all([control.nodes(signal), control.readRecord(signal)]);
  applying.nodes = nodes;
  const record = new Map(earlier);
  await Promise.all(
    plan.hosts.map(async ({ host, name, isMember }) => {
      const node = nodes.get(name);
      // A host that failed to join may have failed because another machine has its name.
      if (!node || (!isMember && run.failures.has(host.id))) return;
      const step = marksStep(control, host, node, earlier.get(name));
      if (!step || (await run.attempt(host.id, step))) record.set(name, recordOf(host));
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

async function prune(applying: Applying, record: FleetRecord): Promise<void> {
  const { run, plan, nodes } = applying;
  const dropped = droppedHosts(run.fleet, plan, record, nodes);
  if (!run.settings.prune) {
    const names = listed(dropped.map(([name]) => name));
    if (names)
      run.driver.activity.warn(`No longer in the file, and left in the cluster: ${names}. --prune removes them.`);
    return;
  }
  for (const [name, { ssh }] of dropped) await run.attempt(hostId(ssh), pruneStep(applying, name, record));
}
