// Host-directory volumes for one node, created and deleted as the real provisioners do it.
import { chmod, mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { reconciler, unless } from './kube.ts';

const HOSTNAME = 'kubernetes.io/hostname';
const PROVISIONED_BY = 'pv.kubernetes.io/provisioned-by';
const VOLUMES = '/api/v1/persistentvolumes';

/** `root` is a function that returns the directory for new volumes. */
export function localPath(node, root) {
  const terms = (volume) => volume.spec.nodeAffinity?.required?.nodeSelectorTerms ?? [];
  return {
    name: 'rancher.io/local-path',
    wants: ({ metadata, spec }) =>
      metadata.annotations['volume.kubernetes.io/selected-node'] === node &&
      spec.accessModes.every((mode) => mode.startsWith('ReadWriteOnce')),
    holds: (volume) =>
      terms(volume).some(({ matchExpressions = [] }) =>
        matchExpressions.some(({ key, values }) => key === HOSTNAME && values?.includes(node)),
      ),
    directory: async (volume, { namespace, name }) => join(await root(), `${volume}_${namespace}_${name}`),
    annotations: { 'local.path.provisioner/selected-node': node },
    source: (path, type) => ({
      ...(type === 'local' ? { local: { path } } : { hostPath: { path, type: 'DirectoryOrCreate' } }),
      nodeAffinity: {
        required: { nodeSelectorTerms: [{ matchExpressions: [{ key: HOSTNAME, operator: 'In', values: [node] }] }] },
      },
    }),
  };
}

export function minikubeHostPath(root) {
  return {
    name: 'k8s.io/minikube-hostpath',
    wants: () => true,
    holds: () => true,
    directory: (_volume, { namespace, name }) => join(root, namespace, name),
    source: (path) => ({ hostPath: { path } }),
  };
}

async function provision(kube, kind, { metadata, spec }) {
  const name = `pvc-${metadata.uid}`;
  const storageClass = await kube.get(`/apis/storage.k8s.io/v1/storageclasses/${spec.storageClassName}`);
  const directory = await kind.directory(name, metadata);
  await mkdir(directory, { recursive: true });
  await chmod(directory, 0o777);
  const { namespace, uid } = metadata;
  const type = metadata.annotations.volumeType ?? storageClass.metadata.annotations?.defaultVolumeType;
  const volume = {
    metadata: { name, annotations: { [PROVISIONED_BY]: kind.name, ...kind.annotations } },
    spec: {
      accessModes: spec.accessModes,
      capacity: { storage: spec.resources.requests.storage },
      claimRef: { apiVersion: 'v1', kind: 'PersistentVolumeClaim', namespace, name: metadata.name, uid },
      persistentVolumeReclaimPolicy: storageClass.reclaimPolicy,
      storageClassName: spec.storageClassName,
      ...kind.source(directory, type?.toLowerCase()),
    },
  };
  await kube.create(VOLUMES, volume).catch(unless(409));
}

async function erase(kube, { metadata, spec }) {
  await rm((spec.hostPath ?? spec.local).path, { recursive: true, force: true });
  await kube.remove(`${VOLUMES}/${metadata.name}`);
}

export function runProvisioner(kube, kind) {
  const isWaiting = (claim) =>
    !claim.spec.volumeName &&
    claim.metadata.annotations?.['volume.kubernetes.io/storage-provisioner'] === kind.name &&
    kind.wants(claim);
  const isDoomed = (volume) =>
    volume.status?.phase === 'Released' &&
    !volume.metadata.deletionTimestamp &&
    volume.spec.persistentVolumeReclaimPolicy === 'Delete' &&
    volume.metadata.annotations?.[PROVISIONED_BY] === kind.name &&
    kind.holds(volume);

  const sync = reconciler(async () => {
    const outcomes = await Promise.allSettled([
      ...claims()
        .filter(isWaiting)
        .map((claim) => provision(kube, kind, claim)),
      ...volumes()
        .filter(isDoomed)
        .map((volume) => erase(kube, volume)),
    ]);
    const failure = outcomes.find(({ status }) => status === 'rejected');
    if (failure) throw failure.reason;
  });
  const claims = kube.watch('/api/v1/persistentvolumeclaims', sync);
  const volumes = kube.watch(VOLUMES, sync);
}
