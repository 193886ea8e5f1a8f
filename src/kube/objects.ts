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
  /** Every namespace, when left out. */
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
/** On every object that Slipway made. */
export const OURS = { [MANAGED_BY]: 'slipway' } as const;

export function isOurs(object: KubeObject): boolean {
  return object.metadata.labels?.[MANAGED_BY] === OURS[MANAGED_BY];
}

/** The annotations by which Helm knows a release's objects. */
export const HELM_RELEASE = 'meta.helm.sh/release-name';
export const HELM_NAMESPACE = 'meta.helm.sh/release-namespace';

export function releaseOwning(object: KubeObject | undefined): string | undefined {
  return object?.metadata.annotations?.[HELM_RELEASE];
}

export function describe({ kind, metadata: { namespace, name } }: KubeObject): string {
  return `${kind} ${namespace ? `${namespace}/` : ''}${name}`;
}

/** The least that names an object, for reading or removing it. */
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
