import { stringify } from 'yaml';
import { mergeValues, type Values } from '../../engine/values.ts';
import { digestOf } from '../../kube/apply.ts';
import { encodeSecret, type KubeObject, OURS, type Resource } from '../../kube/objects.ts';
import {
  CLUSTER_ROLE_BINDINGS,
  CLUSTER_ROLES,
  CONFIG_MAPS,
  DEPLOYMENTS,
  SECRETS,
  SERVICE_ACCOUNTS,
} from '../../kube/resources.ts';
import type { Settings } from '../../settings/table.ts';
import { BUILD, type Build, isLatest } from './image.ts';
import { AGENT_RULES } from './rbac.ts';

export const AGENT = 'pipeops-agent';
/** The name of both the Secret and the ConfigMap that configure the agent. */
export const AGENT_CONFIG = 'pipeops-agent-config';
/** The agent's identity. It makes this ConfigMap itself, and Slipway never applies one over it. */
export const AGENT_STATE = 'pipeops-agent-state';
export const AGENT_STATE_SECRET = 'pipeops-agent-secrets';
export const AGENT_PORT = 8080;
/** On the pod, the digest of all that the agent reads only as it starts. A change rolls the pod. */
export const REVISION = 'slipway/revision';

/** That of the vendor's manifest, so that their `--selector` recipes work. It can never change. */
const AGENT_SELECTOR = { 'app.kubernetes.io/name': AGENT, 'app.kubernetes.io/component': 'agent' };
export const CONFIG_FOLDER = '/etc/pipeops';
/** In the agent's ConfigMap: all that is carried but the variables, which are in its Secret. */
export const CARRIED_KEY = 'adopted.json';

/** What an adopted agent had, and Slipway has no setting for. */
export interface Carried {
  variables: Record<string, string>;
  config?: Values;
  pod?: object;
  resources?: object;
  volumes?: object[];
  mounts?: object[];
}

export const SPEC_SETTINGS = [
  'namespace',
  'clusterName',
  'apiUrl',
  'agentImage',
  'logLevel',
  'ingressSync',
  'autoInstall',
] as const;

export type AgentSpec = Pick<Settings, (typeof SPEC_SETTINGS)[number]> & {
  token: string;
  /** The text of a private CA's certificate. */
  ca?: string;
  /** The cluster has a public load balancer, so traffic need not go through the tunnel. */
  isPublic?: boolean;
  /** No registry can be reached, so even `latest` is taken from the node. */
  offline?: boolean;
  build?: Build;
  carried?: Carried;
};

export function agentObjects(spec: AgentSpec): KubeObject[] {
  const { namespace } = spec;
  const object = (
    resource: Resource<unknown>,
    name: string,
    component: string,
    fields: object,
    namespaced = true,
  ): KubeObject => ({
    ...resource,
    metadata: {
      name,
      ...(namespaced && { namespace }),
      labels: { 'app.kubernetes.io/name': AGENT, 'app.kubernetes.io/component': component, ...OURS },
    },
    ...fields,
  });
  const { variables, ...carried } = spec.carried ?? {};
  const environment = {
    ...variables,
    PIPEOPS_TOKEN: spec.token,
    PIPEOPS_API_URL: spec.apiUrl,
    PIPEOPS_CLUSTER_NAME: spec.clusterName,
  };
  const files = {
    'config.yaml': configFile(spec),
    ...(spec.ca && { 'ca.crt': spec.ca }),
    ...(spec.carried && { [CARRIED_KEY]: JSON.stringify(carried, null, 2) }),
  };
  const binding = {
    roleRef: { apiGroup: 'rbac.authorization.k8s.io', kind: 'ClusterRole', name: AGENT },
    subjects: [{ kind: 'ServiceAccount', name: AGENT, namespace }],
  };
  return [
    object(SERVICE_ACCOUNTS, AGENT, 'rbac', {}),
    object(CLUSTER_ROLES, AGENT, 'rbac', { rules: AGENT_RULES }, false),
    object(CLUSTER_ROLE_BINDINGS, AGENT, 'rbac', binding, false),
    object(SECRETS, AGENT_CONFIG, 'config', { type: 'Opaque', data: encodeSecret(environment) }),
    object(CONFIG_MAPS, AGENT_CONFIG, 'config', { data: files }),
    object(DEPLOYMENTS, AGENT, 'agent', { spec: deploymentSpec(spec, digestOf([environment, files])) }),
  ];
}

function configFile({ clusterName, apiUrl, ingressSync, ca, isPublic, carried }: AgentSpec): string {
  const config = {
    agent: {
      cluster_name: clusterName,
      // Both are on unless said otherwise, and the second rewrites the class of every Ingress in the cluster.
      enable_ingress_sync: ingressSync,
      compatibility: { ingress: { switch_existing_to_traefik: false } },
      truthful_readiness_probe: true,
    },
    pipeops: { api_url: apiUrl, ...(ca && { tls: { ca_file: `${CONFIG_FOLDER}/ca.crt` } }) },
    tunnels: { routing: { force_tunnel_mode: !isPublic } },
  };
  return stringify(mergeValues([carried?.config ?? {}, config]), {
    defaultStringType: 'QUOTE_DOUBLE',
    defaultKeyType: 'PLAIN',
    lineWidth: 0,
    doubleQuotedAsJSON: true,
  });
}

function deploymentSpec(spec: AgentSpec, revision: string): object {
  const probe = (path: string, timing: object): object => ({
    httpGet: { path, port: 'http' },
    timeoutSeconds: 5,
    ...timing,
  });
  const { build, carried } = spec;
  const image = build?.pinned ? `${spec.agentImage}@${build.digest}` : spec.agentImage;
  const container = {
    name: 'agent',
    image,
    imagePullPolicy: isLatest(image) && !spec.offline ? 'Always' : 'IfNotPresent',
    args: [`--config=${CONFIG_FOLDER}/config.yaml`, `--log-level=${spec.logLevel}`, '--in-cluster=true'],
    envFrom: [{ secretRef: { name: AGENT_CONFIG } }],
    env: [
      { name: 'ENABLE_INGRESS_SYNC', value: String(spec.ingressSync) },
      { name: 'PIPEOPS_AUTO_INSTALL_COMPONENTS', value: String(spec.autoInstall) },
    ],
    ports: [{ name: 'http', containerPort: AGENT_PORT }],
    resources: carried?.resources ?? {
      requests: { cpu: '100m', memory: '128Mi' },
      limits: { cpu: '500m', memory: '512Mi' },
    },
    livenessProbe: probe('/health', { initialDelaySeconds: 60, periodSeconds: 30 }),
    readinessProbe: probe('/ready', { periodSeconds: 5 }),
    securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: ['ALL'] } },
    volumeMounts: [
      { name: 'config', mountPath: CONFIG_FOLDER, readOnly: true },
      { name: 'tmp', mountPath: '/tmp' },
      ...(carried?.mounts ?? []),
    ],
  };
  return {
    replicas: 1,
    // Two pods would register under one identity.
    strategy: { type: 'Recreate' },
    selector: { matchLabels: AGENT_SELECTOR },
    template: {
      metadata: {
        labels: AGENT_SELECTOR,
        annotations: {
          [REVISION]: digestOf([revision, container, build?.digest]),
          ...(build && { [BUILD]: build.digest }),
        },
      },
      spec: {
        serviceAccountName: AGENT,
        // A Service named `agent` would otherwise set AGENT_PORT, which the agent reads.
        enableServiceLinks: false,
        nodeSelector: { 'kubernetes.io/os': 'linux' },
        tolerations: ['control-plane', 'master'].map((role) => ({
          key: `node-role.kubernetes.io/${role}`,
          operator: 'Exists',
          effect: 'NoSchedule',
        })),
        securityContext: {
          runAsNonRoot: true,
          runAsUser: 1000,
          runAsGroup: 1000,
          fsGroup: 1000,
          seccompProfile: { type: 'RuntimeDefault' },
        },
        containers: [container],
        volumes: [
          { name: 'config', configMap: { name: AGENT_CONFIG } },
          { name: 'tmp', emptyDir: {} },
          ...(carried?.volumes ?? []),
        ],
        ...carried?.pod,
      },
    },
  };
}
