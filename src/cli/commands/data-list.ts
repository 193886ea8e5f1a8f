import { join } from 'node:path';
import { monitoringClaims } from '../../addons/monitoring/storage.ts';
import { readIdentity } from '../../agent/identity.ts';
import { AGENT_STATE } from '../../agent/manifests.ts';
import { folderOf, type KeptSet } from '../../kept-data/kept-store.ts';
import { pathOf } from '../../kept-data/volumes.ts';
import type { Volume } from '../../kube/resources.ts';
import type { Target } from '../../target/target.ts';
import { clusterWithKeptData, IN_CLUSTER, keptOnHost } from '../kept-data.ts';
import type { Session } from '../session.ts';

interface Listed {
  name: string;
  keptAt?: string;
  /** Whether the next install takes it up. */
  reattach: boolean;
  clusterId?: string;
  volumes: { claim: string; where: string }[];
}

export async function run(session: Session): Promise<void> {
  session.readOnly();
  const listed = (await keptOnHost(session)).map(describeSet);
  const target = await clusterWithKeptData(session);
  if (target) listed.push(await describeInCluster(target, session.signal));
  session.result.kept = listed;
  if (listed.length === 0) session.say('No data is kept.');
  for (const { name, keptAt, reattach, clusterId, volumes } of listed) {
    session.say(
      `${name}: ${keptAt ? `kept on ${keptAt.slice(0, 10)}, ` : ''}${reattach ? 'for the next install' : 'set aside by --fresh'}`,
    );
    if (clusterId) session.say(`  agent identity, cluster ID ${clusterId}`);
    for (const { claim, where } of volumes) session.say(`  ${claim}\n    ${where}`);
  }
}

function describeSet(set: KeptSet): Listed {
  const identity = set.objects.find(({ metadata }) => metadata.name === AGENT_STATE)?.data as
    | Record<string, string>
    | undefined;
  const volumes = set.volumes.map(({ volume, claim, folder, node }) => ({
    claim: claim ? `${claim.metadata.namespace}/${claim.metadata.name}` : volume.metadata.name,
    where:
      folder === undefined
        ? `${pathOf(volume as Volume) ?? 'its own storage'}${node ? ` on ${node}` : ''}`
        : join(folderOf(set), folder),
  }));
  return { name: set.name, keptAt: set.keptAt, reattach: set.reattach, clusterId: identity?.cluster_id, volumes };
}

async function describeInCluster({ cluster, settings }: Target, signal: AbortSignal): Promise<Listed> {
  const kube = await cluster.kube(signal);
  const [identity, claims] = await Promise.all([
    readIdentity(kube, settings.namespace),
    monitoringClaims(kube, settings.monitoringNamespace),
  ]);
  const volumes = claims.map(({ metadata, spec }) => ({
    claim: `${metadata.namespace}/${metadata.name}`,
    where: `volume ${spec?.volumeName}`,
  }));
  return { name: IN_CLUSTER, reattach: true, clusterId: identity?.data.cluster_id, volumes };
}
