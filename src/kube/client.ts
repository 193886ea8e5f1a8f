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

/** The Kubernetes API, as objects. A kind that the cluster does not serve reads as having no objects. */
export class Kube {
  private constructor(
    readonly connection: Connection,
    private readonly discovered: Map<string, Promise<Discovery | undefined>>,
    readonly signal?: AbortSignal,
  ) {}

  static async connect(access: ClusterAccess): Promise<Kube> {
    return new Kube(await Connection.open(access), new Map());
  }

  /** The same connection, with requests that end when this signal fires. */
  until(signal: AbortSignal): Kube {
    return new Kube(this.connection, this.discovered, signal);
  }

  request<T>(request: RequestSpec): Promise<T> {
    return this.connection.json<T>({ signal: this.signal, ...request });
  }

  /** For answers that are not objects: logs, and what a pod or Service says through the proxy. */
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

  /** The live form of an object. */
  read(object: KubeObject): Promise<KubeObject | undefined> {
    return this.get<KubeObject>(resourceOf(object), object.metadata.name, object.metadata.namespace);
  }

  async list<T>(resource: Resource<T>, selection: Selection = {}): Promise<T[]> {
    return (await this.snapshot(resource, selection)).items;
  }

  /** A list, with the version from which a watch continues it. */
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

  /** Server-side apply, which refuses unknown fields. The fields given become Slipway's. */
  async apply(object: KubeObject, { dryRun = false } = {}): Promise<KubeObject> {
    return this.request({
      method: 'PATCH',
      path: await this.servedPath(object, object.metadata.name),
      query: {
        fieldManager: FIELD_MANAGER,
        force: 'true',
        fieldValidation: 'Strict',
        dryRun: dryRun ? 'All' : undefined,
      },
      contentType: 'application/apply-patch+yaml',
      body: object,
    });
  }

  /** Fails with status 409 if the object exists. */
  async create(object: KubeObject): Promise<KubeObject> {
    const query = { fieldManager: FIELD_MANAGER };
    return this.request({ method: 'POST', path: await this.servedPath(object), query, body: object });
  }

  /** Fails with status 409 if the object carries a resourceVersion that is no longer the live one. */
  async replace(object: KubeObject): Promise<KubeObject> {
    const query = { fieldManager: FIELD_MANAGER };
    return this.request({
      method: 'PUT',
      path: await this.servedPath(object, object.metadata.name),
      query,
      body: object,
    });
  }

  async patch(object: KubeObject, patch: unknown, type: keyof typeof PATCH_TYPES = 'merge'): Promise<KubeObject> {
    const path = await this.servedPath(object, object.metadata.name);
    const query = { fieldManager: FIELD_MANAGER };
    return this.request({ method: 'PATCH', path, query, contentType: PATCH_TYPES[type], body: patch });
  }

  /** Asks for an object to be deleted. It may linger: see `waitUntilGone`. */
  async remove(object: KubeObject): Promise<void> {
    const path = await this.pathOf(object, object.metadata.namespace, object.metadata.name);
    if (path) await orAbsent(this.request({ method: 'DELETE', path, body: { propagationPolicy: 'Background' } }));
  }

  /** How the cluster serves a kind; undefined if it does not. */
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
      // A CRD may yet add it.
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

  private async servedPath(object: KubeObject, name?: string): Promise<string> {
    const path = await this.pathOf(object, object.metadata.namespace ?? 'default', name);
    if (path) return path;
    throw new SlipwayError('kind-not-served', `The cluster does not serve ${object.kind} in ${object.apiVersion}.`, {
      fix: 'Install the CRD or operator that provides it, then run the same command.',
    });
  }
}

export function resourceOf({ apiVersion, kind }: Resource<unknown>): Resource {
  return { apiVersion, kind };
}

function groupPath(apiVersion: string): string {
  const escaped = apiVersion.split('/').map(encodeURIComponent).join('/');
  return apiVersion.includes('/') ? `/apis/${escaped}` : `/api/${escaped}`;
}

async function orAbsent<T>(answer: Promise<T>): Promise<T | undefined> {
  try {
    return await answer;
  } catch (error) {
    if (hasStatus(error, 404)) return undefined;
    throw error;
  }
}

/** Undefined for a user who may not read it. */
export function unlessForbidden<T>(answer: Promise<T>): Promise<T | undefined> {
  return answer.catch((error) => (hasStatus(error, 403) ? undefined : Promise.reject(error)));
}

export const USE_ADMIN = 'Choose a context with cluster-admin rights, with --context or --kubeconfig.';

export interface Right {
  verb: string;
  resource: string;
  group?: string;
  namespace?: string;
}

/** Whether this connection's user has a right. */
export async function isAllowed(kube: Kube, resourceAttributes: Right): Promise<boolean> {
  const { status } = await kube.request<{ status: { allowed: boolean } }>({
    method: 'POST',
    path: '/apis/authorization.k8s.io/v1/selfsubjectaccessreviews',
    body: { apiVersion: 'authorization.k8s.io/v1', kind: 'SelfSubjectAccessReview', spec: { resourceAttributes } },
  });
  return status.allowed;
}
