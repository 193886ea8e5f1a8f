import { stringify } from 'yaml';
import { mergeValues, type Values } from '../engine/values.ts';
import { digestOf } from '../kube/apply.ts';
import {
  CLUSTER_ROLE_BINDINGS,
  CLUSTER_ROLES,
  CONFIG_MAPS,
  DEPLOYMENTS,
  type Deployment,
  encodeSecret,
  isOurs,
  type KubeObject,
  OURS,
  type Resource,
  releaseOwning,
  SECRETS,
  SERVICE_ACCOUNTS,
} from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';
import { AGENT_RULES } from './rbac.ts';
import { HARDENED, SCRIPT_FILE, SUPERVISOR, SUPERVISOR_SCRIPT, supervision } from './supervisor.ts';

export const AGENT = 'pipeops-agent';
/** The name of both the Secret and the ConfigMap that configure the agent. */
export const AGENT_CONFIG = 'pipeops-agent-config';
/** The agent's identity. The agent creates this ConfigMap itself, and Slipway never overwrites it. */
export const AGENT_STATE = 'pipeops-agent-state';
export const AGENT_STATE_SECRET = 'pipeops-agent-secrets';
export const AGENT_PORT = 8080;
/** A pod annotation with the digest of everything that the agent reads only at startup. A change restarts the pod. */
export const REVISION = 'slipway/revision';
/** A pod annotation with the digest that a mutable tag pointed to when the pod was rolled out. */
export const BUILD = 'slipway/image-digest';
/** A pod annotation which shows that auto-install is on only so that the agent reports the monitoring addresses. */
export const REPORTS_MONITORING = 'slipway/reports-monitoring';

/** The selector of the vendor's manifest, so that the vendor's `--selector` commands work. A selector is immutable. */
const AGENT_SELECTOR = { 'app.kubernetes.io/name': AGENT, 'app.kubernetes.io/component': 'agent' };
/** The kinds of the agent's objects that have no namespace. */
export const CLUSTER_WIDE = [CLUSTER_ROLES.kind, CLUSTER_ROLE_BINDINGS.kind];
export const CONFIG_DIRECTORY = '/etc/pipeops';
/** The ConfigMap key for the settings carried over from an adopted agent. Its variables are in the Secret instead. */
export const CARRIED_KEY = 'adopted.json';

/** The configuration of an adopted agent for which Slipway has no setting. */
export interface Carried {
  variables: Record<string, string>;
  config?: Values;
  pod?: object;
  resources?: object;
  volumes?: object[];
  mounts?: object[];
}

/** One build of `latest`. It is `pinned` if a registry serves it, since a node may have another build with that tag. */
interface Build {
  digest: string;
  pinned?: boolean;
}

export type AgentSpec = Pick<
  Settings,
  'namespace' | 'clusterName' | 'apiUrl' | 'agentImage' | 'logLevel' | 'ingressSync' | 'autoInstall'
> & {
  token: string;
  /** The text of a private CA's certificate. */
  ca?: string;
  /** Ingress sync is on and the ingress controller has a public address, so traffic need not go through the tunnel. */
  isPublic?: boolean;
  /** Without it the agent has no supervisor. */
  busyboxImage?: string;
  reportsMonitoring?: boolean;
  build?: Build;
  carried?: Carried;
};

export function agentObjects(spec: AgentSpec): KubeObject[] {
  const { namespace } = spec;
  const object = (resource: Resource<unknown>, name: string, component: string, fields: object): KubeObject => ({
    ...resource,
    metadata: {
      name,
      ...(!CLUSTER_WIDE.includes(resource.kind) && { namespace }),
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
  const script = spec.busyboxImage && { [SCRIPT_FILE]: SUPERVISOR_SCRIPT };
  const binding = {
    roleRef: { apiGroup: 'rbac.authorization.k8s.io', kind: 'ClusterRole', name: AGENT },
    subjects: [{ kind: 'ServiceAccount', name: AGENT, namespace }],
  };
  return [
    object(SERVICE_ACCOUNTS, AGENT, 'rbac', {}),
    object(CLUSTER_ROLES, AGENT, 'rbac', { rules: AGENT_RULES }),
    object(CLUSTER_ROLE_BINDINGS, AGENT, 'rbac', binding),
    object(SECRETS, AGENT_CONFIG, 'config', { type: 'Opaque', data: encodeSecret(environment) }),
    object(CONFIG_MAPS, AGENT_CONFIG, 'config', { data: files }),
    // The script has its own component label, since the vendor's `--selector` command skips the configuration objects.
    ...(script ? [object(CONFIG_MAPS, SUPERVISOR, 'supervisor', { data: script })] : []),
    object(DEPLOYMENTS, AGENT, 'agent', { spec: deploymentSpec(spec, digestOf([environment, files, script])) }),
  ];
}

/** The image as the user named it, and the build that the Deployment runs, if that is recorded. */
export function imageOf(deployment: Deployment | undefined): { image?: string; build?: Build } {
  const template = deployment?.spec?.template;
  const [image, digest] = [template?.spec?.containers[0]?.image, template?.metadata?.annotations?.[BUILD]];
  if (!digest) return { image };
  const pinned = !!image?.endsWith(`@${digest}`);
  return { image: image?.replace(`@${digest}`, ''), build: { digest, ...(pinned && { pinned }) } };
}

export function imageToRun({ agentImage, build }: AgentSpec): string {
  return build?.pinned ? `${agentImage}@${build.digest}` : agentImage;
}

export function agentVariables({ autoInstall, reportsMonitoring, ca }: AgentSpec): { name: string; value: string }[] {
  const variables = {
    ...(reportsMonitoring && {
      SLIPWAY_REPORTS_MONITORING: 'true',
      // If the admission policy is deleted, the agent's Helm still cannot reach the cluster, so it replaces nothing.
      HELM_KUBEAPISERVER: 'https://127.0.0.1:1',
    }),
    // The kubelet expands the reference. Every Slipway release treats only a literal "true" as the user's choice.
    PIPEOPS_AUTO_INSTALL_COMPONENTS: reportsMonitoring ? '$(SLIPWAY_REPORTS_MONITORING)' : String(autoInstall),
    // The agent uses the CA in its configuration only for the WebSocket, but it registers routes over HTTPS.
    ...(ca && { SSL_CERT_DIR: CONFIG_DIRECTORY }),
  };
  return Object.entries(variables).map(([name, value]) => ({ name, value }));
}

export function podAnnotations({ build, reportsMonitoring }: AgentSpec, revision: string): Record<string, string> {
  return {
    [REVISION]: revision,
    ...(build && { [BUILD]: build.digest }),
    ...(reportsMonitoring && { [REPORTS_MONITORING]: 'true' }),
  };
}

function configFile({ clusterName, apiUrl, ingressSync, ca, isPublic, carried }: AgentSpec): string {
  const config = {
    agent: {
      cluster_name: clusterName,
      // The agent turns both on by default, and the second rewrites the class of every Ingress in the cluster.
      enable_ingress_sync: ingressSync,
      compatibility: { ingress: { switch_existing_to_traefik: false } },
      truthful_readiness_probe: true,
    },
    pipeops: { api_url: apiUrl, ...(ca && { tls: { ca_file: `${CONFIG_DIRECTORY}/ca.crt` } }) },
    tunnels: { routing: { force_tunnel_mode: !isPublic } },
  };
  return configYaml(mergeValues([carried?.config ?? {}, config]));
}

/** Every string is quoted, as the vendor's `sed` command expects. */
export function configYaml(config: object): string {
  return stringify(config, {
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
  const supervised = spec.busyboxImage ? supervision(spec.busyboxImage, AGENT_PORT) : undefined;
  const container = {
    name: 'agent',
    image: imageToRun(spec),
    // This also applies to `latest`, so that the agent does not depend on a registry after a reboot.
    imagePullPolicy: 'IfNotPresent',
    args: [`--config=${CONFIG_DIRECTORY}/config.yaml`, `--log-level=${spec.logLevel}`, '--in-cluster=true'],
    envFrom: [{ secretRef: { name: AGENT_CONFIG } }],
    env: agentVariables(spec),
    ports: [{ name: 'http', containerPort: AGENT_PORT }],
    resources: carried?.resources ?? {
      requests: { cpu: '100m', memory: '128Mi' },
      limits: { cpu: '500m', memory: '512Mi' },
    },
    livenessProbe: probe('/health', { initialDelaySeconds: 60, periodSeconds: 30 }),
    readinessProbe: probe('/ready', { periodSeconds: 5 }),
    ...supervised?.container,
    securityContext: HARDENED,
    volumeMounts: [
      { name: 'config', mountPath: CONFIG_DIRECTORY, readOnly: true },
      { name: 'tmp', mountPath: '/tmp' },
      ...(supervised?.volumeMounts ?? []),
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
        // The vendor's guide finds the pod by `app`.
        labels: { ...AGENT_SELECTOR, app: AGENT },
        annotations: {
          ...podAnnotations(spec, digestOf([revision, container, build?.digest, supervised])),
          'kubectl.kubernetes.io/default-container': container.name,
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
        initContainers: supervised?.initContainers,
        containers: [container],
        volumes: [
          { name: 'config', configMap: { name: AGENT_CONFIG } },
          { name: 'tmp', emptyDir: {} },
          ...(supervised?.volumes ?? []),
          ...(carried?.volumes ?? []),
        ],
        ...carried?.pod,
      },
    },
  };
}

export function revisionOf(deployment: Deployment | undefined): string | undefined {
  return deployment?.spec?.template.metadata?.annotations?.[REVISION];
}

/** An agent from Slipway's chart has Helm's label instead of Slipway's, but its pod has a revision annotation. */
export function isForeign(deployment: Deployment): boolean {
  return !isOurs(deployment) && !revisionOf(deployment);
}

/** Whether Slipway installed this agent through Helm, which labels it as Helm's own. */
export function isOurChart(deployment: Deployment): boolean {
  return !!releaseOwning(deployment) && !!revisionOf(deployment);
}
