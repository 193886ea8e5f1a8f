// Just enough of an API server for removals: lists, label selectors, and deletes that cascade as Kubernetes' do.
import { gzipSync } from 'node:zlib';
import type { KubeObject, Metadata, Resource, Selection } from '../../../src/kube/objects.ts';

const API_VERSIONS = {
  Namespace: 'v1',
  Secret: 'v1',
  ConfigMap: 'v1',
  PersistentVolumeClaim: 'v1',
  StatefulSet: 'apps/v1',
  CustomResourceDefinition: 'apiextensions.k8s.io/v1',
  ServiceMonitor: 'monitoring.coreos.com/v1',
  ScrapeConfig: 'monitoring.coreos.com/v1alpha1',
  Certificate: 'cert-manager.io/v1',
  Tenant: 'example.com/v1',
};
const CLUSTER_SCOPED = ['Namespace', 'CustomResourceDefinition', 'Tenant'];

export type Kind = keyof typeof API_VERSIONS;

let made = 0;

export function object(kind: Kind, name: string, metadata: Partial<Metadata> = {}, fields = {}): KubeObject {
  return {
    apiVersion: API_VERSIONS[kind],
    kind,
    metadata: { name, uid: `${++made}`, ...metadata },
    spec: {},
    ...fields,
  };
}

export function crd(kind: Kind, labels: Record<string, string>): KubeObject {
  const [group, version] = API_VERSIONS[kind].split('/');
  const spec = { group, names: { kind }, versions: [{ name: version, served: true, storage: true }] };
  return object('CustomResourceDefinition', `${kind.toLowerCase()}s.${group}`, { labels }, { spec });
}

/** Helm's record of a release. It is Slipway's if it has a scope. */
export function release(name: string, namespace: string, scope?: string): KubeObject {
  const labels = { owner: 'helm', name, version: '1', status: 'deployed', ...(scope && { 'slipway/scope': scope }) };
  const data = { release: btoa(gzipSync(JSON.stringify({ chart: { metadata: { name } } })).toString('base64')) };
  return object('Secret', `sh.helm.release.v1.${name}.v1`, { namespace, labels }, { data });
}

export const ownedBy = (...owners: KubeObject[]): Partial<Metadata> => ({
  ownerReferences: owners.map(({ apiVersion, kind, metadata: { name, uid = '' } }) => ({
    apiVersion,
    kind,
    name,
    uid,
  })),
});

export class MemoryCluster {
  /** What was deleted by name, and not along with something else. */
  readonly deleted: KubeObject[] = [];

  constructor(public objects: KubeObject[]) {}

  until = () => this;
  endpoint = async ({ apiVersion, kind }: Resource) => API_VERSIONS[kind as Kind] === apiVersion || undefined;
  snapshot = async (resource: Resource, selection: Selection) => ({ items: await this.list(resource, selection) });
  read = (wanted: KubeObject) => this.get(wanted, wanted.metadata.name, wanted.metadata.namespace);

  async get(resource: Resource, name: string, namespace?: string) {
    return (await this.list(resource, { namespace, fields: `metadata.name=${name}` }))[0];
  }

  async list({ apiVersion, kind }: Resource, { namespace, labels = '', fields }: Selection = {}) {
    return this.objects
      .filter((each) => each.kind === kind && each.apiVersion === apiVersion && matches(each, labels))
      .filter(({ metadata }) => !namespace || !metadata.namespace || metadata.namespace === namespace)
      .filter(({ metadata }) => !fields || fields === `metadata.name=${metadata.name}`);
  }

  async request({ path }: { path: string }) {
    const served = Object.entries(API_VERSIONS);
    if (path !== '/apis') {
      const kinds = served.filter(([, apiVersion]) => apiVersion === path.replace(/^\/apis?\//, ''));
      const resource = (kind: string) => ({
        name: kind,
        kind,
        namespaced: !CLUSTER_SCOPED.includes(kind),
        verbs: ['delete'],
      });
      return { resources: kinds.map(([kind]) => resource(kind)) };
    }
    const grouped = [...new Set(Object.values(API_VERSIONS))].filter((apiVersion) => apiVersion !== 'v1');
    const groups = [...Map.groupBy(grouped, (apiVersion) => apiVersion.split('/')[0]).values()];
    const versions = groups.map((group) => group.map((groupVersion) => ({ groupVersion })));
    return { groups: versions.map((each) => ({ versions: each, preferredVersion: each[0] })) };
  }

  async remove(wanted: KubeObject) {
    const live = await this.read(wanted);
    if (!live) return;
    this.deleted.push(live);
    const { names } = live.spec as { names?: { kind: string } };
    const isInside = ({ metadata }: KubeObject) =>
      live.kind === 'Namespace' && metadata.namespace === live.metadata.name;
    this.drop((each) => each === live || each.kind === names?.kind || isInside(each));
  }

  /** Deletes objects, and then collects those whose owners are all gone. */
  drop(isDoomed: (object: KubeObject) => boolean): void {
    if (!this.objects.some(isDoomed)) return;
    this.objects = this.objects.filter((each) => !isDoomed(each));
    const uids = this.objects.map(({ metadata }) => metadata.uid);
    this.drop(({ metadata }) => !!metadata.ownerReferences?.every(({ uid }) => !uids.includes(uid)));
  }
}

function matches({ metadata: { labels = {} } }: KubeObject, selector: string): boolean {
  return [...selector.matchAll(/([^,=! ]+)(?:(!?=)([^,]*)| in \(([^)]*)\))/g)].every(
    ([, key = '', operator, value, set]) => (set?.split(',') ?? [value]).includes(labels[key]) !== (operator === '!='),
  );
}
