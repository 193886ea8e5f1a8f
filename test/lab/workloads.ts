/** A PVC, and a busybox pod of the same name that mounts it at /data and serves that directory on port 8080. */
export function podWithClaim(name: string, { node = '', script = 'true' } = {}) {
  const metadata = { name, labels: { app: name } };
  const claim = { accessModes: ['ReadWriteOnce'], resources: { requests: { storage: '1Mi' } } };
  const pod = {
    nodeSelector: node ? { 'kubernetes.io/hostname': node } : undefined,
    terminationGracePeriodSeconds: 1,
    volumes: [{ name: 'data', persistentVolumeClaim: { claimName: name } }],
    containers: [
      {
        name: 'main',
        image: 'docker.io/library/busybox:1.37',
        command: ['sh', '-ec', `${script}; exec httpd -f -p 8080 -h /data`],
        volumeMounts: [{ name: 'data', mountPath: '/data' }],
        readinessProbe: { tcpSocket: { port: 8080 }, periodSeconds: 1 },
      },
    ],
  };
  const items = [
    { apiVersion: 'v1', kind: 'PersistentVolumeClaim', metadata, spec: claim },
    { apiVersion: 'v1', kind: 'Pod', metadata, spec: pod },
  ];
  return JSON.stringify({ apiVersion: 'v1', kind: 'List', items });
}
