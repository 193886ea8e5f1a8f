import type * as k8s from '@kubernetes/client-node';

export interface Metadata {
  name: string;
  namespace?: string;
  uid?: string;
  resourceVersion?: string;
  generation?: number;
  creationTimestamp?: string;
  deletionTimestamp?: string;
  labels?: Record<string, string>;
  annotations?: Record<string, string>;
  finalizers?: string[];
  ownerReferences?: { apiVersion: string; kind: string; name: string; uid: string }[];
}

/** Any Kubernetes object, with all of its fields. */
export interface KubeObject {
  apiVersion: string;
  kind: string;
  metadata: Metadata;
  [field: string]: unknown;
}

/** A kind of object, with the TypeScript type that its objects are read as. */
export interface Resource<T = KubeObject> {
  apiVersion: string;
  kind: string;
  /** Never set: it only carries the type. */
  shape?: T;
}

export interface Selection {
  /** The default is all namespaces. */
  namespace?: string;
  labels?: string;
  fields?: string;
}

export interface Condition {
  type: string;
  status: string;
  reason?: string;
  message?: string;
}

export const MANAGED_BY = 'app.kubernetes.io/managed-by';
/** This label is on every object that Slipway created. */
export const OURS = { [MANAGED_BY]: 'slipway' } as const;

export function isOurs(object: KubeObject): boolean {
  return object.metadata.labels?.[MANAGED_BY] === OURS[MANAGED_BY];
}

/** Helm uses these annotations to identify the objects of a release. */
export const HELM_RELEASE = 'meta.helm.sh/release-name';
export const HELM_NAMESPACE = 'meta.helm.sh/release-namespace';

export function releaseOwning(object: KubeObject | undefined): string | undefined {
  return object?.metadata.annotations?.[HELM_RELEASE];
}

export function describe({ kind, metadata: { namespace, name } }: KubeObject): string {
  return `${kind} ${namespace ? `${namespace}/` : ''}${name}`;
}

/** Returns a minimal object reference, for reading or deleting the object. */
export function named<T>({ apiVersion, kind }: Resource<T>, name: string, namespace?: string): KubeObject {
  return { apiVersion, kind, metadata: { name, namespace } };
}

export function selector(labels: Record<string, string>): string {
  return Object.entries(labels)
    .map(([name, value]) => `${name}=${value}`)
    .join(',');
}

export function condition(object: KubeObject | undefined, type: string): Condition | undefined {
  return (object?.status as { conditions?: Condition[] } | undefined)?.conditions?.find((each) => each.type === type);
}

export function isTrue(object: KubeObject | undefined, conditionType: string): boolean {
  return condition(object, conditionType)?.status === 'True';
}

export function encodeSecret(values: Record<string, string>): Record<string, string> {
  return Object.fromEntries(Object.entries(values).map(([key, text]) => [key, Buffer.from(text).toString('base64')]));
}

export function decodeSecret(secret: { data?: Record<string, string> } | undefined): Record<string, string> {
  return Object.fromEntries(
    Object.entries(secret?.data ?? {}).map(([key, encoded]) => [key, Buffer.from(encoded, 'base64').toString()]),
  );
}

const SUFFIXES = new Map<string, number>([
  ['', 1],
  ['m', 1e-3],
  ...[...'kMGTPE'].map((letter, index): [string, number] => [letter, 1000 ** (index + 1)]),
  ...[...'KMGTPE'].map((letter, index): [string, number] => [`${letter}i`, 1024 ** (index + 1)]),
]);

export const MEBIBYTE = 1024 ** 2;

/** A Kubernetes quantity such as `250m` or `5Gi`, in cores or bytes. One that is missing or malformed is 0. */
export function quantity(text: unknown): number {
  const [, count, suffix = ''] = /^([\d.]+(?:e\d+)?)([a-zA-Z]*)$/.exec(String(text)) ?? [];
  return Number(count) * (SUFFIXES.get(suffix) ?? 0) || 0;
}

/** An object as the API returns it. Timestamps are strings, although these types declare them as dates. */
export type Live<T> = Omit<T, 'metadata' | 'apiVersion' | 'kind'> & KubeObject;

export type Pod = Live<k8s.V1Pod>;
export type Node = Live<k8s.V1Node>;
export type Secret = Live<k8s.V1Secret>;
export type ConfigMap = Live<k8s.V1ConfigMap>;
export type Service = Live<k8s.V1Service>;
export type Deployment = Live<k8s.V1Deployment>;
export type Claim = Live<k8s.V1PersistentVolumeClaim>;
export type Volume = Live<k8s.V1PersistentVolume>;

/** The path segment of each built-in kind, and whether it is namespaced, so that these need no discovery. */
export const BUILT_IN = new Map<string, { plural: string; namespaced: boolean }>();

function builtIn<T = KubeObject>(apiVersion: string, kind: string, namespaced = true): Resource<T> {
  // The plural follows English rules: pods, ingresses, policies.
  const plural = `${kind.toLowerCase().replace(/s$/, 'se').replace(/y$/, 'ie')}s`;
  BUILT_IN.set(`${apiVersion}/${kind}`, { plural, namespaced });
  return { apiVersion, kind };
}

const RBAC = 'rbac.authorization.k8s.io/v1';
const ADMISSION = 'admissionregistration.k8s.io/v1';
const NETWORKING = 'networking.k8s.io/v1';

export const NAMESPACES = builtIn('v1', 'Namespace', false);
export const NODES = builtIn<Node>('v1', 'Node', false);
export const PODS = builtIn<Pod>('v1', 'Pod');
export const EVENTS = builtIn<Live<k8s.CoreV1Event>>('v1', 'Event');
export const SECRETS = builtIn<Secret>('v1', 'Secret');
export const CONFIG_MAPS = builtIn<ConfigMap>('v1', 'ConfigMap');
export const SERVICES = builtIn<Service>('v1', 'Service');
export const SERVICE_ACCOUNTS = builtIn('v1', 'ServiceAccount');
export const CLAIMS = builtIn<Claim>('v1', 'PersistentVolumeClaim');
export const VOLUMES = builtIn<Volume>('v1', 'PersistentVolume', false);
export const DEPLOYMENTS = builtIn<Deployment>('apps/v1', 'Deployment');
export const REPLICA_SETS = builtIn<Live<k8s.V1ReplicaSet>>('apps/v1', 'ReplicaSet');
export const STATEFUL_SETS = builtIn<Live<k8s.V1StatefulSet>>('apps/v1', 'StatefulSet');
export const DAEMON_SETS = builtIn<Live<k8s.V1DaemonSet>>('apps/v1', 'DaemonSet');
export const JOBS = builtIn('batch/v1', 'Job');
export const CRON_JOBS = builtIn('batch/v1', 'CronJob');
export const LEASES = builtIn('coordination.k8s.io/v1', 'Lease');
export const ROLES = builtIn(RBAC, 'Role');
export const ROLE_BINDINGS = builtIn(RBAC, 'RoleBinding');
export const CLUSTER_ROLES = builtIn(RBAC, 'ClusterRole', false);
export const CLUSTER_ROLE_BINDINGS = builtIn(RBAC, 'ClusterRoleBinding', false);
export const ADMISSION_POLICIES = builtIn(ADMISSION, 'ValidatingAdmissionPolicy', false);
export const ADMISSION_POLICY_BINDINGS = builtIn(ADMISSION, 'ValidatingAdmissionPolicyBinding', false);
export const API_SERVICES = builtIn('apiregistration.k8s.io/v1', 'APIService', false);
export const INGRESSES = builtIn<Live<k8s.V1Ingress>>(NETWORKING, 'Ingress');
export const INGRESS_CLASSES = builtIn<Live<k8s.V1IngressClass>>(NETWORKING, 'IngressClass', false);
export const STORAGE_CLASSES = builtIn<Live<k8s.V1StorageClass>>('storage.k8s.io/v1', 'StorageClass', false);
export const CRDS = builtIn<Live<k8s.V1CustomResourceDefinition>>(
  'apiextensions.k8s.io/v1',
  'CustomResourceDefinition',
  false,
);

export const CERTIFICATES: Resource = { apiVersion: 'cert-manager.io/v1', kind: 'Certificate' };

export const DEFAULT_CLASS = 'storageclass.kubernetes.io/is-default-class';

/** Kubernetes still honours the annotation's older name. */
export function isDefaultClass({ metadata: { annotations = {} } }: KubeObject): boolean {
  return [annotations[DEFAULT_CLASS], annotations['storageclass.beta.kubernetes.io/is-default-class']].includes('true');
}
