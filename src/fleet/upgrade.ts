import { etcdMembers } from '../distros/k3s/join/membership.ts';
import { pollUntil, withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import type { Activity, Step } from '../engine/plan.ts';
import { isTrue, type Node } from '../kube/objects.ts';
import { CORDONED } from './control.ts';
import { type FleetApplyContext, uploadArtifacts } from './host-steps.ts';
import { nodeGiven, type PlannedHost } from './plan.ts';

const BACK_WITHIN_MS = 300_000;

/** Servers one by one, then workers in batches. Returns false, having stopped, at the first that does not come back. */
export async function upgradeFleet(shared: FleetApplyContext): Promise<boolean> {
  const { run, plan, nodes, missed } = shared;
  // A node that still bears our cordon is one at which an earlier run stopped.
  const due = plan.hosts.filter(
    ({ upgradeFrom, name }) => upgradeFrom || nodes.get(name)?.metadata.annotations?.[CORDONED],
  );
  const missedServer = missed.find(({ host }) => host.role === 'server');
  if (missedServer && due.some(({ upgradeFrom }) => upgradeFrom)) {
    run.caller.warn(`Nothing is upgraded or added while the server ${missedServer.host.id} cannot be reached.`);
    return false;
  }
  const workers = due.filter(({ host }) => host.role === 'worker');
  const size =
    run.settings.upgradeBatch ??
    Math.max(1, Math.floor(plan.hosts.filter(({ host }) => host.role === 'worker').length / 4));
  const batches = [
    ...due.filter(({ host }) => host.role === 'server').map((server) => [server]),
    ...Map.groupBy(workers, (_, index) => Math.floor(index / size)).values(),
  ];
  for (const batch of batches) {
    const cameBack = await Promise.all(
      batch.map((planned) => run.attempt(planned.host.id, upgradeStep(shared, planned))),
    );
    if (cameBack.includes(false)) return false;
  }
  return true;
}

function upgradeStep(shared: FleetApplyContext, planned: PlannedHost): Step {
  const { run, plan, control } = shared;
  const { host, name, upgradeFrom, report } = planned;
  // An earlier run may have stopped with the new binary in place and the old one running.
  const version = upgradeFrom ? plan.version : String(report.held.kubernetesVersion);
  const what = upgradeFrom ? `drain, and upgrade k3s from ${upgradeFrom} to ${version}` : 'return to service';
  return {
    id: `upgrade.${host.id}`,
    title: `${host.id}: ${what}`,
    async inspect() {
      run.plan(host.id, [`${what.charAt(0).toUpperCase()}${what.slice(1)}`]);
      return 'needed';
    },
    async apply(context) {
      const { signal } = context;
      // Whatever can fail without harm comes before the node is taken out of service.
      await uploadArtifacts(shared, planned, !!upgradeFrom, context);
      const nodes = await control.nodes(signal);
      const node = nodes.get(name);
      if (upgradeFrom && host.role === 'server') requireOtherServers(name, [...nodes.values()]);
      if (upgradeFrom && node && nodes.size > 1 && isTrue(node, 'Ready')) {
        await control.drain(node, context, run.caller.overrides.timeout);
      }
      const given = { ...nodeGiven(host, run.caller.overrides), kubernetesVersion: version, k3sOnly: true, yes: true };
      await planned.remote.call(['upgrade'], { ...given, clusterType: 'k3s' }, context);
      await waitUntilBack(shared, name, version, context);
      await control.uncordon(name, signal);
    },
  };
}

function requireOtherServers(name: string, nodes: Node[]): void {
  const down = etcdMembers(nodes).find((node) => node.metadata.name !== name && !isTrue(node, 'Ready'));
  if (!down) return;
  throw new SlipwayError(
    'fleet-quorum',
    `The server ${down.metadata.name} is not Ready, so ${name} is not restarted.`,
    {
      fix: 'Bring that server back, or drop it from the file and apply with --prune and the old version.',
    },
  );
}

/** As the cluster sees it, and not only the host. */
async function waitUntilBack(
  { run, control }: FleetApplyContext,
  name: string,
  version: string,
  activity: Activity,
): Promise<void> {
  const patience = withTimeout(run.caller.overrides.timeout ?? BACK_WITHIN_MS, activity.signal);
  const release = (full = ''): string => full.replace(/\+.*/, '');
  const isBack = async (): Promise<boolean> => {
    const node = (await control.nodes(patience, name).catch(() => undefined))?.get(name);
    return isTrue(node, 'Ready') && release(node?.status?.nodeInfo?.kubeletVersion) === release(version);
  };
  activity.progress('Waiting until it is Ready again');
  await pollUntil(isBack, patience, 1_000).catch(() => {
    throw new SlipwayError('fleet-node-lost', `${name} did not come back Ready, so the upgrade stopped there.`, {
      fix: 'See `slipway status` on that host. It stays cordoned until it is back.',
    });
  });
}
