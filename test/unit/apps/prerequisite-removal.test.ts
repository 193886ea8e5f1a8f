import { expect, test } from 'vitest';
import { entryOf, releaseEntry } from '../../../src/apps/framework/inventory.ts';
import { AppRecord } from '../../../src/apps/framework/record.ts';
import { planAppRemoval } from '../../../src/apps/framework/uninstall.ts';
import { stepsOf } from '../../../src/engine/plan.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { previewPlan } from '../../../src/engine/runner.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { crd, MemoryCluster, object, ownedBy } from '../monitoring/memory-cluster.ts';

const { signal } = new AbortController();
const STEP = 'prerequisite.cert-manager.remove';
const LISTED = 'The prerequisite cert-manager';
const OF_SHOP = { labels: { 'slipway/app': 'shop' } };
const certificate = (metadata = {}) => object('Certificate', 'web', { namespace: 'shop', ...metadata });
const ofRelease = (namespace: string, more = {}) => ({
  annotations: { 'meta.helm.sh/release-name': 'shop', 'meta.helm.sh/release-namespace': namespace, ...more },
});

/** Plans the uninstall of the app shop, for which Slipway installed cert-manager. */
async function planOn(objects, { inventory = [], state = 'installed', purge = false, otherApp = '' } = {}) {
  const [kube, receipt] = [new MemoryCluster(objects), Receipt.unsaved()];
  const cluster = { kube: async () => kube, receipt: async () => receipt, capabilities: { ours: false } };
  const note = async (kind, name: string, details: object) =>
    (await AppRecord.open(cluster, kind, name, signal)).update({ state: 'installed', ...details });
  const release = releaseEntry('release', { name: 'cert-manager', namespace: 'cert-manager' });
  await note('prerequisite', 'cert-manager', { inventory: [release] });
  await note('app', 'shop', { state, inventory, prerequisites: ['cert-manager'] });
  if (otherApp) await note('app', otherApp, { prerequisites: ['cert-manager'] });
  const record = await AppRecord.open(cluster, 'app', 'shop', signal);
  const removal = await planAppRemoval(undefined, { cluster, record, settings: resolveSettings({ purge }) }, signal);
  const inspect = () =>
    stepsOf(removal.plan)
      .find(({ id }) => id === STEP)
      .inspect({ signal });
  return { ...removal, kube, inspect };
}

test('a repeated uninstall lists the prerequisite that it would now remove', async () => {
  const { removes, inspect } = await planOn([], { state: 'removed' });
  expect([removes, await inspect()]).toEqual([[LISTED], 'needed']);
});

test('a prerequisite that another app needs is listed as kept, and a dry run skips it', async () => {
  const { removes, keeps, plan } = await planOn([], { otherApp: 'blog' });
  expect({ removes, keeps }).toEqual({ removes: [], keeps: [`${LISTED}, since blog needs it`] });
  expect(await previewPlan(plan, Receipt.unsaved(), signal)).toContainEqual(
    expect.objectContaining({ id: STEP, outcome: 'skipped', reason: 'blog needs it' }),
  );
});

test('a prerequisite that was listed as kept is kept, even if its user is removed meanwhile', async () => {
  const { keeps, kube, inspect } = await planOn([certificate()]);
  expect(keeps).toEqual([`${LISTED}, since Certificate shop/web uses it`]);
  kube.objects = [];
  expect(await inspect()).toEqual({ skip: 'Certificate shop/web uses it' });
});

test('a prerequisite that was listed for removal is kept if it has a new user', async () => {
  const { removes, kube, inspect } = await planOn([]);
  expect(removes).toEqual([LISTED]);
  kube.objects.push(certificate());
  expect(await inspect()).toEqual({ skip: 'Certificate shop/web uses it' });
});

const tenant = object('Tenant', 'shop', OF_SHOP);
const tenants = crd('Tenant', OF_SHOP.labels);
const usersTenant = object('Tenant', 'theirs');
const chart = releaseEntry('chart', { name: 'shop', namespace: 'apps' });
const entry = entryOf('objects', certificate());

test.for([
  ['the app made', [certificate(OF_SHOP)], entry, [true, true]],
  ['the app made to be kept', [certificate(OF_SHOP)], { ...entry, keep: true }, [false, true]],
  ["someone made in the place of the app's", [certificate()], entry, [false, false]],
  ["the app's resource owns", [tenant, certificate(ownedBy(tenant))], entryOf('objects', tenant), [true, true]],
  ["came with the app's chart", [certificate(ofRelease('apps'))], chart, [true, true]],
  [
    "the app's chart keeps",
    [certificate(ofRelease('apps', { 'helm.sh/resource-policy': 'keep' }))],
    chart,
    [false, true],
  ],
  ['came with another release of that name', [certificate(ofRelease('other'))], chart, [false, false]],
  [
    "an object of the app's CRD owns",
    [tenants, usersTenant, certificate(ownedBy(usersTenant))],
    entryOf('crds', tenants),
    [false, true],
  ],
])('a Certificate that %s counts only if it outlasts the uninstall or the purge', async ([, objects, made, goes]) => {
  const plans = await Promise.all([false, true].map((purge) => planOn(objects, { inventory: [made], purge })));
  expect(plans.map(({ removes }) => removes.includes(LISTED))).toEqual(goes);
  expect(plans.map(({ keeps }) => !keeps.some((line) => line.startsWith(LISTED)))).toEqual(goes);
});
