// Servers restart one at a time. Slipway's usual Lease cannot ensure that, because it expires while its holder's API is
// down.

import { pollUntil } from '../../../engine/async.ts';
import { messageOf } from '../../../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../../../engine/plan.ts';
import { Kube } from '../../../kube/client.ts';
import { type KubeObject, LEASES, NODES, named, OURS } from '../../../kube/objects.ts';
import { listed } from '../../../preflight/check.ts';
import { isHeardFrom, isServerNode } from '../join/membership.ts';
import { ADMIN_KUBECONFIG } from '../layout.ts';
import { postponed } from './obstacles.ts';

const TURN = named(LEASES, 'slipway-renewal', 'kube-system');
/**
 * This is longer than a restart and its checks can take. A server that fails in its turn blocks the others for this
 * long.
 */
const TURN_SECONDS = 900;
const LOOK_EVERY_MS = 1_000;

const specOf = (lease?: KubeObject): { holderIdentity?: string; renewTime?: string; leaseDurationSeconds?: number } =>
  lease?.spec ?? {};

function isLive(lease: KubeObject | undefined): boolean {
  const { renewTime = '', leaseDurationSeconds = 0 } = specOf(lease);
  return Math.abs(Date.now() - Date.parse(renewTime)) < leaseDurationSeconds * 1000;
}

/** Connects again each time, because the restart replaces the certificate in the admin kubeconfig. */
const connect = async (signal: AbortSignal): Promise<Kube> =>
  (await Kube.connect({ files: [ADMIN_KUBECONFIG] })).until(signal);

/** If two servers try to acquire the Lease at the same time, the API server rejects one of them. */
async function tryToTake(kube: Kube, name: string, { progress }: Activity): Promise<boolean> {
  const [turn, run] = await Promise.all([kube.read(TURN), kube.get(LEASES, 'slipway', 'kube-system')]);
  const holder = isLive(turn) && specOf(turn).holderIdentity;
  if (isLive(run) || (holder && holder !== name)) {
    progress(holder ? `The server ${holder} is renewing its certificates` : 'Another Slipway command is running');
    return false;
  }
  const renewTime = new Date().toISOString().replace('Z', '000Z');
  const ours = {
    ...TURN,
    metadata: { ...TURN.metadata, labels: OURS, resourceVersion: turn?.metadata.resourceVersion },
    spec: { holderIdentity: name, leaseDurationSeconds: TURN_SECONDS, renewTime },
  };
  await (turn ? kube.replace(ours) : kube.create(ours));
  return true;
}

async function silentServers(kube: Kube, self: string, { signal, progress }: Activity): Promise<string[]> {
  const others = (await kube.list(NODES)).filter((node) => isServerNode(node) && node.metadata.name !== self);
  if (others.length > 0) progress('Checking the other servers');
  const alive = await Promise.all(others.map((node) => isHeardFrom(kube, node, signal)));
  return others.filter((_, index) => !alive[index]).map(({ metadata }) => metadata.name);
}

export function turnSteps(name: string, isUrgent: boolean): { take: Step; release: Step } {
  const take: Step = {
    id: 'certificates.turn',
    title: 'Wait until no other server is restarting',
    bookkeeping: true,
    timeoutMs: 2 * TURN_SECONDS * 1000,
    async apply(context) {
      const { signal, progress, warn } = context;
      const kube = await connect(signal);
      // With two servers, the API is down here too while the other restarts.
      const look = () => tryToTake(kube, name, context).catch((error) => void progress(messageOf(error), 'raw'));
      await pollUntil(look, signal, LOOK_EVERY_MS);
      const silent = await silentServers(kube, name, context);
      if (silent.length === 0) return;
      const reason = `Not every other server is healthy (${listed(silent)}), so a restart could stop the cluster's API.`;
      if (isUrgent) return warn('certificates.urgent', `${reason} The certificates cannot wait any longer.`);
      await kube.remove(TURN);
      throw postponed({ reason, fix: 'Recover that server, or remove it with `slipway remove-node NAME`.' });
    },
  };
  const release: Step = {
    id: 'certificates.turn-end',
    title: 'Let the next server restart',
    kind: 'record',
    bookkeeping: true,
    optional: true,
    inspect: async ({ signal }) => doneIf(specOf(await (await connect(signal)).read(TURN)).holderIdentity !== name),
    apply: async ({ signal }) => (await connect(signal)).remove(TURN),
  };
  return { take, release };
}
