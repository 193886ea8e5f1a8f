import { expect, test } from 'vitest';
import { markClaims, tenantOf, userOfCrd } from '../../../src/apps/framework/sharing.ts';
import { KUBENEST } from '../../../src/apps/kubenest/kubenest.ts';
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
  patch: async (target, { metadata }) => Object.assign(target.metadata, metadata),
});
const RECORD = {
  owner: 'demo',
  details: { inventory: [{ apiVersion: 'helm', kind: 'Release', name: 'demo', namespace: 'ns' }] },
};
const OF_RELEASE = { annotations: { 'meta.helm.sh/release-name': 'demo' } };

test("someone's claim or custom resource keeps a namespace, and the claim of the app's StatefulSet does not", async () => {
  const claim = object('PersistentVolumeClaim', 'data-db-0');
  const theirs = object('PersistentVolumeClaim', 'data-other-0');
  const set = object('StatefulSet', 'db', OF_RELEASE, { volumeClaimTemplates: [{ metadata: { name: 'data' } }] });
  await markClaims(holding(set, claim, theirs), RECORD);
  expect(await tenantOf(holding(claim), 'ns', 'demo')).toBeUndefined();
  expect(await tenantOf(holding(claim, theirs), 'ns', 'demo')).toContain('data-other-0');
  expect(await tenantOf(holding(crd('db.io', 'Cluster'), object('Cluster', 'pg')), 'ns', 'demo')).toContain('ns/pg');
});

test('a CRD is in use by a separate Argo CD or another app, and not by the bundled one', async () => {
  const applications = crd('argoproj.io', 'Application');
  const userAmong = (objects, others = []) => userOfCrd(holding(...objects), applications, RECORD, others);
  expect(await userAmong([object('Deployment', 'demo-argocd-server', OF_RELEASE)])).toBeUndefined();
  expect(await userAmong([object('Deployment', 'argocd-server', { namespace: 'argocd' })])).toContain('argocd-server');
  const other = { name: 'other', inventory: [{ apiVersion: 'argoproj.io/v1alpha1', kind: 'Application' }] };
  expect(await userAmong([], [other])).toBe('other');
});

test.for(['flux', 'argocd'])('a confidential file stays out of a rendering for %s', async (format) => {
  const given = { clusterId: 'id', hubUrl: 'wss://hub.example/ws', chartValues: { gitea: { password: 'hunter2' } } };
  const text = toYaml(await renderApp(KUBENEST, given, resolveSettings({ format }), undefined));
  expect(text).not.toContain('hunter2');
  expect(text).toContain('# Left out: the input chart-values');
});
