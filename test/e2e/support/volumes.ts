import { type Host, type RunOptions, waitFor } from '../../lab/index.ts';

/** A pod's spec that mounts the volume `data` at /data and idles. */
export function idlePod(more = {}) {
  const command = ['sh', '-c', 'trap exit TERM; sleep 86400 & wait'];
  const volumeMounts = [{ name: 'data', mountPath: '/data' }];
  return {
    terminationGracePeriodSeconds: 1,
    containers: [{ name: 'main', image: 'docker.io/library/busybox:1.37', command, volumeMounts }],
    ...more,
  };
}

export const claimSpec = { accessModes: ['ReadWriteOnce'], resources: { requests: { storage: '3Mi' } } };

/** Runs kubectl in one namespace, with functions that write data to a PVC and read it through a pod. */
export function workspace(host: Host, namespace: string, options: RunOptions = {}) {
  const kubectl = (args: string[], input?: object) =>
    host.kubectl(['-n', namespace, ...args], { ...options, input: input && JSON.stringify(input) });
  const apply = (apiVersion: string, kind: string, name: string, spec?: object) =>
    waitFor(() => kubectl(['apply', '-f', '-'], { apiVersion, kind, metadata: { name }, spec }));
  const inPod = async (pod: string, script: string) => {
    await waitFor(() => kubectl(['wait', '--for=condition=Ready', `pod/${pod}`, '--timeout=20s']));
    return kubectl(['exec', pod, '--', 'sh', '-ec', script]);
  };
  /** The pod only refers to the PVC, so the PVC must already exist. */
  const mount = (claim: string, more = {}) =>
    apply(
      'v1',
      'Pod',
      claim,
      idlePod({ volumes: [{ name: 'data', persistentVolumeClaim: { claimName: claim } }], ...more }),
    );

  return {
    kubectl,
    apply,
    inPod,
    mount,
    /** Creates static PersistentVolumes from a map of names to paths. Each is bound to a PVC of the same name. */
    async byHand(paths: Record<string, string>) {
      const items = Object.entries(paths).flatMap(([name, path]) => {
        const common = { accessModes: claimSpec.accessModes, storageClassName: '' };
        const volume = { ...common, capacity: { storage: '3Mi' }, hostPath: { path, type: 'DirectoryOrCreate' } };
        const claim = { ...claimSpec, ...common, volumeName: name };
        return [
          { apiVersion: 'v1', kind: 'PersistentVolume', metadata: { name }, spec: volume },
          { apiVersion: 'v1', kind: 'PersistentVolumeClaim', metadata: { name }, spec: claim },
        ];
      });
      await apply('v1', 'Namespace', namespace);
      await kubectl(['apply', '-f', '-'], { apiVersion: 'v1', kind: 'List', items });
      await waitFor(async () => !(await kubectl(['get', 'pv'])).includes('Available'), { timeoutMs: 600_000 });
    },
    /** Returns the path of a PVC's volume on its node. */
    async pathOf(claim: string) {
      const volume = await kubectl(['get', `pvc/${claim}`, '-ojsonpath={.spec.volumeName}']);
      return kubectl(['get', `pv/${volume}`, '-ojsonpath={.spec.hostPath.path}{.spec.local.path}']);
    },
    /** Returns the digest of the random bytes that it wrote. */
    async fill(claim: string, { node = '', spec = {} } = {}) {
      await apply('v1', 'Namespace', namespace);
      await apply('v1', 'PersistentVolumeClaim', claim, { ...claimSpec, ...spec });
      await mount(claim, node ? { nodeSelector: { 'kubernetes.io/hostname': node } } : {});
      return inPod(claim, `${WRITE}; ${DIGEST}`);
    },
    async read(claim: string) {
      await mount(claim);
      return inPod(claim, DIGEST);
    },
  };
}

export const WRITE =
  'mkdir -m 700 /data/private; head -c 65536 /dev/urandom >/data/private/file; chown 999 /data/private/file';
export const DIGEST = 'sha256sum /data/private/file; stat -c %u /data/private/file';
