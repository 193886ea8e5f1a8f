// A stand-in for the agent's chart, with the real chart's values and pitfalls: the token is also written to the
// ConfigMap, `rbac.create` also makes the release own its namespace, and a false `enableIngressSync` is treated as
// unset.
import type { Host } from '../host/host.ts';
import { settings } from '../settings.ts';

const labels = 'app.kubernetes.io/name: pipeops-agent, app.kubernetes.io/instance: {{ .Release.Name }}';
const head = (apiVersion: string, kind: string, name: string) => `apiVersion: ${apiVersion}
kind: ${kind}
metadata: { name: ${name}, labels: { ${labels}, app.kubernetes.io/managed-by: Helm } }`;

const values = {
  image: { repository: 'ghcr.io/pipeopshq/pipeops-k8-agent', tag: 'latest', pullPolicy: 'IfNotPresent' },
  agent: {
    args: ['--config=/etc/pipeops/config.yaml', '--in-cluster=true'],
    cluster: { name: '' },
    pipeops: { apiUrl: 'https://api.pipeops.io', token: '' },
    enableIngressSync: true,
  },
  rbac: { create: true },
  podAnnotations: {},
  readinessProbe: { initialDelaySeconds: 15, periodSeconds: 10 },
};

const templates = {
  'namespace.yaml': `{{ if .Values.rbac.create }}\n${head('v1', 'Namespace', '{{ .Release.Namespace }}')}\n{{ end }}`,
  'serviceaccount.yaml': head('v1', 'ServiceAccount', 'pipeops-agent'),
  'secret.yaml': `${head('v1', 'Secret', 'pipeops-agent-config')}
data: { token: {{ .Values.agent.pipeops.token | default "your-token-here" | b64enc }} }`,
  'configmap.yaml': `${head('v1', 'ConfigMap', 'pipeops-agent-config')}
data:
  config.yaml: |
    agent: { enable_ingress_sync: {{ .Values.agent.enableIngressSync | default true }} }
    pipeops: { token: {{ quote .Values.agent.pipeops.token }} }`,
  'deployment.yaml': `${head('apps/v1', 'Deployment', 'pipeops-agent')}
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector: { matchLabels: { ${labels} } }
  template:
    metadata: { labels: { ${labels} }, annotations: {{ toJson .Values.podAnnotations }} }
    spec:
      serviceAccountName: pipeops-agent
      securityContext: { runAsNonRoot: true, runAsUser: 65532 }
      volumes: [{ name: config, configMap: { name: pipeops-agent-config } }]
      containers:
        - name: pipeops-agent
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ toJson .Values.agent.args }}
          volumeMounts: [{ name: config, mountPath: /etc/pipeops }]
          readinessProbe:
            httpGet: { path: /ready, port: 8080 }
            initialDelaySeconds: {{ .Values.readinessProbe.initialDelaySeconds }}
            periodSeconds: {{ .Values.readinessProbe.periodSeconds }}
          env:
            - { name: PIPEOPS_API_URL, value: {{ quote .Values.agent.pipeops.apiUrl }} }
            - { name: PIPEOPS_CLUSTER_NAME, value: {{ quote .Values.agent.cluster.name }} }
            - { name: PIPEOPS_TOKEN, valueFrom: { secretKeyRef: { name: pipeops-agent-config, key: token } } }`,
};

/** Pushes the chart from any host to the real chart's path in the lab's registry. `more` adds templates. */
export async function pushAgentChart(host: Host, version: string, more: Record<string, string> = {}) {
  const directory = `/srv/chart-${version}`;
  await host.write(`${directory}/Chart.yaml`, JSON.stringify({ apiVersion: 'v2', name: 'pipeops-agent', version }));
  await host.write(`${directory}/values.yaml`, JSON.stringify(values));
  for (const [name, text] of Object.entries({ ...templates, ...more })) {
    await host.write(`${directory}/templates/${name}`, `${text}\n`);
  }
  await host.must(`cd /srv; /opt/lab/bin/helm package ${directory}
    /opt/lab/bin/helm push --ca-file ${settings.SLIPWAY_CA_FILE} pipeops-agent-${version}.tgz \
      oci://registry.lab.test/pipeopshq/pipeops-agent`);
}
