import { expect, test } from 'vitest';
import { KUBENEST } from '../../../src/apps/catalog/kubenest/kubenest.ts';
import { userOfCrd } from '../../../src/apps/framework/uninstall.ts';
import { labelOwnClaims, labelOwnObjects } from '../../../src/apps/framework/unlabelled-objects.ts';
import { renderApp, toYaml } from '../../../src/apps/render/render.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const object = (kind: string, name: string, metadata = {}, spec = {}) => ({
  kind,
  metadata: { name, namespace: 'ns', ...metadata },
  spec,
});
const crd = (group: string, kind: string) =>
  object(
    'CustomResourceDefinition',
    group,
    {},
    { group, names: { kind }, scope: 'Namespaced', versions: [{ name: 'v1', served: true }] },
  );
const holding = (...objects) => ({
  list: async ({ kind }) => objects.filter((each) => each.kind === kind),
  get: async ({ kind }, name) => objects.find((each) => each.kind === kind && each.metadata.name === name),
  read: async (wanted) => wanted,
  patch: async (target, { metadata }) => Object.assign(target.metadata, metadata),
});
const marked = (objects) => objects.flatMap(({ metadata }) => (metadata.labels ? metadata.name : []));
const RECORD = {
  owner: 'demo',
  details: { inventory: [{ apiVersion: 'helm', kind: 'Release', name: 'demo', namespace: 'ns' }] },
};
const OF_RELEASE = { annotations: { 'meta.helm.sh/release-name': 'demo' } };

test("the PVC of the app's StatefulSet is marked, and someone else's is not", async () => {
  const claim = object('PersistentVolumeClaim', 'data-db-0');
  const theirs = object('PersistentVolumeClaim', 'data-other-0');
  const set = object('StatefulSet', 'db', OF_RELEASE, { volumeClaimTemplates: [{ metadata: { name: 'data' } }] });
  await labelOwnClaims(holding(set, claim, theirs), RECORD);
  expect(marked([claim, theirs])).toEqual(['data-db-0']);
});

test("a Secret is the app's if only its own controllers wrote it, or cert-manager did for its Certificate", async () => {
  const ours = { labels: { 'slipway/app': 'demo' } };
  const running = (name: string, metadata: object, ...containers: object[]) =>
    object('Deployment', name, metadata, { template: { spec: { containers } } });
  const secret = (name: string, ...managers: string[]) =>
    object('Secret', name, {
      managedFields: managers.map((manager) => ({ manager })),
      annotations: { 'cert-manager.io/certificate-name': name },
    });
  const secrets = [
    secret('made', 'demo-operator'),
    secret('edited', 'demo-operator', 'kubectl-edit'),
    secret('by-a-common-name', 'manager'),
    secret('by-a-tool', 'kubectl'),
    secret('issued', 'cert-manager'),
    secret('issued-for-another', 'cert-manager'),
  ];
  const cluster = holding(
    ...secrets,
    running('demo', ours, ...['/demo-operator', '/manager', 'kubectl'].map((program) => ({ command: [program] }))),
    running('another', {}, { name: 'manager' }),
    object('Certificate', 'issued', ours, { secretName: 'issued' }),
    object('Certificate', 'issued-for-another', {}, { secretName: 'issued-for-another' }),
  );
  const inventory = [{ apiVersion: 'v1', kind: 'Namespace', name: 'ns' }];
  await labelOwnObjects(cluster, { owner: 'demo', details: { inventory } }, []);
  expect(marked(secrets)).toEqual(['made', 'issued']);
});

test('a CRD is in use by a separate Argo CD or another app, and not by the bundled one', () => {
  const applications = crd('argoproj.io', 'Application');
  const userAmong = (objects, others = []) => userOfCrd(applications, RECORD, others, objects);
  expect(userAmong([object('Deployment', 'demo-argocd-server', OF_RELEASE)])).toBeUndefined();
  expect(userAmong([object('Deployment', 'argocd-server', { namespace: 'argocd' })])).toContain('argocd-server');
  const other = { name: 'other', inventory: [{ apiVersion: 'argoproj.io/v1alpha1', kind: 'Application' }] };
  expect(userAmong([], [other])).toBe('other');
});

test.for(['flux', 'argocd'])('a confidential file stays out of a rendering for %s', async (format) => {
  const given = { clusterId: 'id', hubUrl: 'wss://hub.example/ws', chartValues: { gitea: { password: 'hunter2' } } };
  const text = toYaml(await renderApp(KUBENEST, given, resolveSettings({ format }), undefined));
  expect(text).not.toContain('hunter2');
  expect(text).toContain('# Left out: the input chart-values');
});
