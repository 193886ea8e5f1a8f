import { SlipwayError } from '../engine/errors.ts';
import { Connection, hasStatus, type RequestSpec } from './connection.ts';
import type { ClusterAccess } from './kubeconfig.ts';
import { BUILT_IN, type KubeObject, type Resource, type Selection } from './objects.ts';

export const FIELD_MANAGER = 'slipway';

interface Endpoint {
  plural: string;
  namespaced: boolean;
}

interface Discovery {
  resources: { name: string; kind: string; namespaced: boolean }[];
}

const PATCH_TYPES = {
  merge: 'application/merge-patch+json',
  strategic: 'application/strategic-merge-patch+json',
  json: 'application/json-patch+json',
} as const;

/** A Kubernetes API client. A kind that the cluster does not serve is treated as having no objects. */
export class Kube {
  private constructor(
    readonly connection: Connection,
    private readonly discovered: Map<string, Promise<Discovery | undefined>>,
    readonly signal?: AbortSignal,
  ) {}

  static async connect(access: ClusterAccess): Promise<Kube> {
    return new Kube(await Connection.open(access), new Map());
  }

  /** Returns a client on the same connection, whose requests are aborted by this signal. */
  until(signal: AbortSignal): Kube {
    return new Kube(this.connection, this.discovered, signal);
  }

  request<T>(request: RequestSpec): Promise<T> {
    return this.connection.json<T>({ signal: this.signal, ...request });
  }

  /** For responses that are not objects, such as logs or a pod's or Service's response through the API server proxy. */
  text(request: RequestSpec): Promise<string> {
    return this.connection.text({ signal: this.signal, ...request });
  }

  async version(): Promise<string> {
    return (await this.request<{ gitVersion: string }>({ path: '/version' })).gitVersion;
  }

  async get<T>(resource: Resource<T>, name: string, namespace?: string): Promise<T | undefined> {
    const path = await this.pathOf(resource, namespace, name);
    return path ? orAbsent(this.request<T>({ path })) : undefined;
  }

  /** Reads the live version of an object. */
  read(object: KubeObject): Promise<KubeObject | undefined> {
    return this.get<KubeObject>(resourceOf(object), object.metadata.name, object.metadata.namespace);
  }

  async list<T>(resource: Resource<T>, selection: Selection = {}): Promise<T[]> {
    return (await this.snapshot(resource, selection)).items;
  }

  /** Lists objects, and returns the resourceVersion from which a watch can continue. */
  async snapshot<T>(resource: Resource<T>, selection: Selection): Promise<{ items: T[]; version?: string }> {
    const path = await this.pathOf(resource, selection.namespace);
    const query = { labelSelector: selection.labels, fieldSelector: selection.fields };
    const list =
      path && (await orAbsent(this.request<{ items: T[]; metadata: KubeObject['metadata'] }>({ path, query })));
    if (!list) return { items: [] };
    return {
      items: list.items.map((item) => ({ ...resourceOf(resource), ...item })),
      version: list.metadata.resourceVersion,
    };
  }

  /** Server-side apply, which rejects unknown fields. Slipway becomes the field manager of the applied fields. */
  apply(object: KubeObject, { dryRun = false } = {}): Promise<KubeObject> {
    const query = { force: 'true', fieldValidation: 'Strict', dryRun: dryRun ? 'All' : undefined };
    return this.write('PATCH', object, { query, contentType: 'application/apply-patch+yaml', changesNothing: dryRun });
  }

  /** Fails with status 409 if the object exists. */
  create(object: KubeObject): Promise<KubeObject> {
    return this.write('POST', object);
  }

  /** Fails with status 409 if the object carries a resourceVersion that is no longer the live one. */
  replace(object: KubeObject): Promise<KubeObject> {
    return this.write('PUT', object);
  }

  patch(object: KubeObject, patch: unknown, type: keyof typeof PATCH_TYPES = 'merge'): Promise<KubeObject> {
    return this.write('PATCH', object, { contentType: PATCH_TYPES[type], body: patch });
  }

  /** Requests the deletion of an object. The object may still exist afterwards: see `waitUntilGone`. */
  async remove(object: KubeObject): Promise<void> {
    const path = await this.pathOf(object, object.metadata.namespace, object.metadata.name);
    if (path) await orAbsent(this.request({ method: 'DELETE', path, body: { propagationPolicy: 'Background' } }));
  }

  /** Returns the API endpoint of a kind, or undefined if the cluster does not serve it. */
  async endpoint({ apiVersion, kind }: Resource<unknown>): Promise<Endpoint | undefined> {
    const known = BUILT_IN.get(`${apiVersion}/${kind}`);
    if (known) return known;
    const asking =
      this.discovered.get(apiVersion) ?? orAbsent(this.request<Discovery>({ path: groupPath(apiVersion) }));
    this.discovered.set(apiVersion, asking);
    let found: Discovery['resources'][number] | undefined;
    try {
      found = (await asking)?.resources.find((each) => each.kind === kind && !each.name.includes('/'));
    } finally {
      // A miss is not cached, because a CRD may add the kind later.
      if (!found) this.discovered.delete(apiVersion);
    }
    return found && { plural: found.name, namespaced: found.namespaced };
  }

  /** The path of one object, or of a collection when no name is given. */
  async pathOf(resource: Resource<unknown>, namespace?: string, name?: string): Promise<string | undefined> {
    const endpoint = await this.endpoint(resource);
    if (!endpoint) return undefined;
    const within = endpoint.namespaced && (namespace ?? (name && 'default'));
    const segments = [...(within ? ['namespaces', within] : []), endpoint.plural, ...(name ? [name] : [])];
    return [groupPath(resource.apiVersion), ...segments.map(encodeURIComponent)].join('/');
  }

  private async write(
    method: RequestSpec['method'],
    object: KubeObject,
    more: Partial<RequestSpec> = {},
  ): Promise<KubeObject> {
    const { namespace, name } = object.metadata;
    const path = await this.pathOf(object, namespace ?? 'default', method === 'POST' ? undefined : name);
    if (!path) {
      throw new SlipwayError('kind-not-served', `The cluster does not serve ${object.kind} in ${object.apiVersion}.`, {
        fix: 'Install the CRD or operator that provides it, then run the same command.',
      });
    }
    return this.request({ method, path, body: object, ...more, query: { fieldManager: FIELD_MANAGER, ...more.query } });
  }
}

export function resourceOf({ apiVersion, kind }: Resource<unknown>): Resource {
  return { apiVersion, kind };
}

export function groupPath(apiVersion: string): string {
  const escaped = apiVersion.split('/').map(encodeURIComponent).join('/');
  return apiVersion.includes('/') ? `/apis/${escaped}` : `/api/${escaped}`;
}

/** Returns the response, or undefined if the API server returns this HTTP status. */
export function unlessStatus<T>(status: number, answer: Promise<T>): Promise<T | undefined> {
  return answer.catch((error) => (hasStatus(error, status) ? undefined : Promise.reject(error)));
}

export const orAbsent = <T>(answer: Promise<T>): Promise<T | undefined> => unlessStatus(404, answer);

/** Returns undefined if RBAC forbids the request. */
export const unlessForbidden = <T>(answer: Promise<T>): Promise<T | undefined> => unlessStatus(403, answer);

export const USE_ADMIN = 'Choose a context with cluster-admin permissions, using --context or --kubeconfig.';

export interface Right {
  verb: string;
  resource: string;
  group?: string;
  namespace?: string;
}

/** Whether the user of this connection has an RBAC permission. */
export async function isAllowed(kube: Kube, resourceAttributes: Right): Promise<boolean> {
  const { status } = await kube.request<{ status: { allowed: boolean } }>({
    method: 'POST',
    changesNothing: true,
    path: '/apis/authorization.k8s.io/v1/selfsubjectaccessreviews',
    body: { apiVersion: 'authorization.k8s.io/v1', kind: 'SelfSubjectAccessReview', spec: { resourceAttributes } },
  });
  return status.allowed;
}

export async function listApiVersions(kube: Kube): Promise<string[]> {
  const { groups } = await kube.request<{ groups: { versions: { groupVersion: string }[] }[] }>({ path: '/apis' });
  return groups.flatMap(({ versions }) => versions.map(({ groupVersion }) => groupVersion));
}
