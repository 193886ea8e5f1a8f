// The Helm releases of the stand-in deploy script. Every container runs busybox.
const busybox = 'docker.io/library/busybox:1.37';
const labels = (name: string) => `{ app.kubernetes.io/name: ${name}, app.kubernetes.io/instance: ${name} }`;
const password =
  'env: [{ name: PASSWORD, valueFrom: { secretKeyRef: { name: nvke-database, key: postgres-password } } }]';
const ready = 'readinessProbe: { tcpSocket: { port: 8080 }, periodSeconds: 1 }';

const workload = (kind: string, name: string, pod: string, more = '') => `apiVersion: apps/v1
kind: ${kind}
metadata: { name: ${name} }
spec:
  selector: { matchLabels: ${labels(name)} }
  template:
    metadata: { labels: ${labels(name)} }
    spec: { terminationGracePeriodSeconds: 0, ${pod} }
  ${more}`;

const service = (name: string, type: string, port = '') => `apiVersion: v1
kind: Service
metadata: { name: ${name} }
spec: { type: ${type}, selector: ${labels(name)}, ports: [{ port: 8080${port} }] }`;

const container = (image: string, script: string, ...more: string[]) =>
  `containers: [{ name: main, image: "${image}", command: [sh, -c, ${JSON.stringify(script)}], ${more.join(', ')} }]`;

/** Like PostgreSQL, it sets its password only when its volume is empty. */
const database = workload(
  'StatefulSet',
  'postgres',
  container(
    busybox,
    '[ -e /data/password ] || printf %s "$PASSWORD" >/data/password; exec httpd -f -p 8080 -h /data',
    password,
    ready,
    'volumeMounts: [{ name: data, mountPath: /data }]',
  ),
  `volumeClaimTemplates:
    - { metadata: { name: data }, spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 1Mi } }, storageClassName: {{ toJson .Values.storageClass }} } }`,
);

const schemaCheck = `until wget -qO /tmp/real postgres.postgres.svc.cluster.local:8080/password; do sleep 1; done
[ "$(cat /tmp/real)" = "$PASSWORD" ] || { echo 'pq: password authentication failed for user postgres'; exit 1; }`;
const schemaJob = `apiVersion: batch/v1
kind: Job
metadata: { name: schema, annotations: { helm.sh/hook: "post-install,post-upgrade" } }
spec: { template: { spec: { restartPolicy: OnFailure, ${container(busybox, schemaCheck, password)} } } }`;

const failingSpire = workload(
  'Deployment',
  'spire-server',
  container(busybox, 'echo failed to load plugin tpm: checksums did not match; sleep 3600', ready),
);

const serveApi = `echo '{"status":"ok"}' | tee /tmp/healthz >/tmp/readyz; exec httpd -f -p 8080 -h /tmp`;
const controller = workload(
  'Deployment',
  'nvke-controller',
  `initContainers: [{ name: profiles, image: "{{ .Values.images.profiles }}", command: ["true"] }], ${container('{{ .Values.images.controller }}', serveApi, ready)}`,
);
const settings = `apiVersion: v1
kind: ConfigMap
metadata: { name: settings }
data: { auth: {{ .Values.auth | default "off" | quote }}, mirror: {{ .Values.mirror | default "" | quote }} }`;

export const items: [item: string, release: string, namespace: string, templates: string[]][] = [
  ['postgresql', 'postgres', 'postgres', [database, service('postgres', 'ClusterIP')]],
  ['temporal', 'temporal', 'temporal', [settings, schemaJob]],
  [
    'spire',
    'spire',
    'spire-server',
    [
      'apiVersion: storage.k8s.io/v1\nkind: CSIDriver\nmetadata: { name: csi.spiffe.io }\nspec: {}',
      `{{ if .Values.foreignAttestor }}\n${failingSpire}\n{{ end }}`,
    ],
  ],
  [
    'controller',
    'nvke-controller',
    'nvke-controller',
    [controller, settings, service('nvke-controller', 'NodePort', ', nodePort: 30080')],
  ],
];
