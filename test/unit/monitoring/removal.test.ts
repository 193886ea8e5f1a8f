import { mkdtempSync, rmSync } from 'node:fs';
import { rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import fc from 'fast-check';
import { describe, expect, onTestFinished, test } from 'vitest';
import { AppRecord } from '../../../src/apps/framework/record.ts';
import { planAppRemoval } from '../../../src/apps/framework/uninstall.ts';
import { inspectStep, type Step, type StepContext, stepsOf } from '../../../src/engine/plan.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import type { KubeObject } from '../../../src/kube/objects.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import type { Target } from '../../../src/target/target.ts';
import { updateRecordsStep, workloadRemoval } from '../../../src/uninstall/workloads.ts';
import { crd, MemoryCluster, object, ownedBy, release } from './memory-cluster.ts';

const HOME = 'pipeops-monitoring';
const OURS = { 'app.kubernetes.io/managed-by': 'slipway' };
const OUR_CRD = { ...OURS, 'slipway/scope': 'app' };
const ofLoki = (namespace: string) => ({
  annotations: { 'meta.helm.sh/release-name': 'loki', 'meta.helm.sh/release-namespace': namespace },
});
const lokiClaim = (metadata = {}) =>
  object('PersistentVolumeClaim', 'storage-loki-0', { namespace: HOME, ...metadata });
const ourNamespace = () => object('Namespace', HOME, { labels: OURS });
const { signal } = new AbortController();

function targetOn(kube: MemoryCluster, overrides = {}): Target {
  const record = Receipt.unsaved();
  const cluster = { kube: async () => kube, receipt: async () => record };
  return { cluster, receipt: Receipt.unsaved(), settings: resolveSettings(overrides) } as unknown as Target;
}

const removalFrom = (objects: KubeObject[], scope: 'app' | 'cluster' = 'app') =>
  workloadRemoval(targetOn(new MemoryCluster(objects)), scope, signal);

/** Runs an uninstall's steps, doing by hand what Helm would do to Loki. It returns the warnings. */
async function carryOut(steps: Step[], kube: MemoryCluster): Promise<string[]> {
  const warnings: string[] = [];
  const context = {
    signal,
    progress() {},
    warn: (_id: string, text: string) => warnings.push(text),
  } as unknown as StepContext;
  const isLoki = ({ metadata: { annotations, labels, namespace, ownerReferences } }: KubeObject) =>
    (annotations?.['meta.helm.sh/release-namespace'] === HOME && !ownerReferences) ||
    (labels?.name === 'loki' && namespace === HOME);
  for (const step of steps) {
    if (step.id === 'remove.component.loki') kube.drop(isLoki);
    else if ((await inspectStep(step, context)) === 'needed') await step.apply(context);
  }
  return warnings;
}

describe('a namespace is kept', () => {
  const tenant = object('Tenant', 'shop');

  test('for an object whose owner is kept', async () => {
    const database = object('StatefulSet', 'db', { namespace: HOME, ...ownedBy(tenant) });
    const { removes, keeps } = await removalFrom([ourNamespace(), tenant, database]);
    expect(removes).toEqual([]);
    expect(keeps).toEqual([`namespace ${HOME}, which also contains StatefulSet ${HOME}/db`]);
    expect((await removalFrom([ourNamespace(), database])).removes).toEqual([`namespace ${HOME}`]);
  });

  test("for such an object in an app's purge too, which deletes the app's own", async () => {
    const labels = { 'slipway/app': 'shop' };
    const namespace = object('Namespace', 'shop', { labels });
    const database = object('StatefulSet', 'db', { namespace: 'shop', labels, ...ownedBy(tenant) });
    const own = object('ConfigMap', 'own', { namespace: 'shop', labels });
    const kube = new MemoryCluster([namespace, tenant, database, own]);
    const { cluster, settings } = targetOn(kube, { purge: true });
    const record = await AppRecord.open(cluster, 'app', 'shop', signal);
    await record.track([{ part: 'all', apiVersion: 'v1', kind: 'Namespace', name: 'shop', keep: true }]);
    const { plan } = await planAppRemoval(undefined, { cluster, settings, record }, signal);
    expect(await carryOut(stepsOf(plan), kube)).toEqual([expect.stringContaining('StatefulSet shop/db')]);
    expect(kube.objects).toEqual([namespace, tenant, database]);
  });

  test('for a kind that is missing from the preferred version of its group', async () => {
    const scrape = object('ScrapeConfig', 'shop', { namespace: HOME });
    expect((await removalFrom([ourNamespace(), scrape])).removes).toEqual([]);
  });

  test('for an object that was created after the confirmation', async () => {
    const kube = new MemoryCluster([ourNamespace()]);
    const { plan } = await workloadRemoval(targetOn(kube), 'app', signal);
    kube.objects.push(object('ConfigMap', 'late', { namespace: HOME }));
    expect(await carryOut(stepsOf(plan), kube)).toEqual([expect.stringContaining(`ConfigMap ${HOME}/late`)]);
    expect(kube.deleted).toEqual([]);
  });
});

describe("a PVC with one of monitoring's names", () => {
  test("is kept for someone else's Loki, when Slipway's Loki in another namespace is removed", async () => {
    const objects = [lokiClaim(), release('loki', HOME), release('loki', 'elsewhere', 'app')];
    expect((await removalFrom(objects)).removes).toEqual(['Loki']);
  });

  test('is deleted only if Slipway installed monitoring in its namespace', async () => {
    const vpa = release('vpa', 'kube-system', 'cluster');
    expect((await removalFrom([lokiClaim(), vpa], 'cluster')).removes).toEqual(['the Vertical Pod Autoscaler']);
    const { removes } = await removalFrom([lokiClaim(), release('loki', HOME, 'app')]);
    expect(removes).toEqual(['Loki', `volume ${HOME}/storage-loki-0`]);
  });
});

describe('cert-manager, on a cluster that is kept,', () => {
  const installed = release('cert-manager', 'cert-manager', 'cluster');

  test('is kept while an app needs it', async () => {
    const target = targetOn(new MemoryCluster([installed]));
    const record = await target.cluster.receipt();
    const note = (state: string) => {
      const details = { format: 1, state, inputs: {}, prerequisites: ['cert-manager'], parts: [], inventory: [] };
      return record.record({ kind: 'app', id: 'shop', scope: 'cluster', details });
    };
    await note('installed');
    const { removes, keeps, plan } = await workloadRemoval(target, 'cluster', signal);
    expect({ removes, keeps }).toEqual({ removes: [], keeps: ['cert-manager, since shop needs it'] });
    expect(stepsOf(plan).map(({ id }) => id)).not.toContain('remove.component.cert-manager');
    await note('removed');
    expect((await workloadRemoval(target, 'cluster', signal)).removes).toEqual(['cert-manager']);
  });

  test('is kept while a Certificate needs it, even one that was created after the confirmation', async () => {
    const certificate = object('Certificate', 'web', { namespace: 'shop' });
    const { keeps } = await removalFrom([installed, certificate], 'cluster');
    expect(keeps).toEqual(['cert-manager, since Certificate shop/web uses it']);

    const kube = new MemoryCluster([installed]);
    const { plan } = await workloadRemoval(targetOn(kube), 'cluster', signal);
    kube.objects.push(certificate);
    const step = stepsOf(plan).find(({ id }) => id === 'remove.component.cert-manager');
    expect(await step?.inspect({ signal } as StepContext)).toEqual({ skip: 'Certificate shop/web uses it' });
  });
});

test('a record that this run created in the cluster is cleared too', async () => {
  const target = targetOn(new MemoryCluster([]));
  const inspect = () => updateRecordsStep(target).inspect({ signal } as StepContext);
  expect(await inspect()).toBe('done');
  await (await target.cluster.receipt()).record({ kind: 'adopted', id: 'agent', scope: 'app' });
  expect(await inspect()).toBe('needed');
});

test('a record that this run created on the host, for its own steps, is cleared too', async () => {
  const where = join(mkdtempSync(join(tmpdir(), 'slipway-removal-')), 'receipt.json');
  onTestFinished(() => rmSync(join(where, '..'), { recursive: true }));
  const store = {
    where,
    read: async () => undefined,
    write: (text: string) => writeFile(where, text),
    remove: () => rm(where),
  };
  const receipt = await Receipt.open(store, { type: 'existing', name: 'shop' });
  const step = updateRecordsStep({ ...targetOn(new MemoryCluster([])), receipt });
  expect(await step.inspect({ signal } as StepContext)).toBe('done');
  await receipt.begin('remove.agent');
  expect(await step.inspect({ signal } as StepContext)).toBe('needed');
});

describe('on any cluster', () => {
  const ORIGINS = [
    'of the release',
    'owned by ours',
    'unmarked',
    'of a release with the same name',
    'owned by theirs',
    'owned by both',
    'owned by theirs, with our marks copied',
    'owned by theirs, in a version that is no longer served',
    'owned by itself',
  ] as const;
  const clusters = fc.record({
    installed: fc.boolean(),
    madeNamespace: fc.boolean(),
    madeCrd: fc.boolean(),
    keepData: fc.boolean(),
    claim: fc.constantFrom('none', 'free', 'owned by theirs'),
    objects: fc.array(
      fc.record({
        kind: fc.constantFrom('ConfigMap', 'StatefulSet', 'ServiceMonitor', 'ScrapeConfig'),
        namespace: fc.constantFrom(HOME, 'shop'),
        origin: fc.constantFrom(...ORIGINS),
        parent: fc.nat(),
      }),
      { maxLength: 6 },
    ),
  });
  type Shape = typeof clusters extends fc.Arbitrary<infer T> ? T : never;

  /** The objects of a cluster, sorted by who really made them. */
  function build({ installed, madeNamespace, madeCrd, claim, objects }: Shape) {
    const tenant = object('Tenant', 'shop');
    const ours: KubeObject[] = [];
    const theirs = [tenant];
    (madeNamespace ? ours : theirs).push(object('Namespace', HOME, { labels: madeNamespace ? OURS : {} }));
    (madeCrd ? ours : theirs).push(crd('ServiceMonitor', madeCrd ? OUR_CRD : {}));
    if (claim === 'free') (installed ? ours : theirs).push(lokiClaim());
    if (claim === 'owned by theirs') theirs.push(lokiClaim(ownedBy(tenant)));
    const password = object('Secret', 'grafana-admin', {
      namespace: HOME,
      labels: { ...OURS, 'slipway/keep': 'true' },
    });
    if (installed) ours.push(release('loki', HOME, 'app'), password);

    for (const [index, { kind, namespace, origin, parent }] of objects.entries()) {
      const pick = (from: KubeObject[]) => {
        const near = from.filter(({ metadata }) => metadata.namespace === namespace && metadata.name.startsWith('n-'));
        return near[parent % near.length];
      };
      const [ourParent, theirParent = tenant] = [pick(ours), pick(theirs)];
      const made = object(kind, `n-${index}`, { namespace });
      const marks = {
        'of the release': installed && ofLoki(HOME),
        'owned by ours': ourParent && ownedBy(ourParent),
        unmarked: {},
        'of a release with the same name': ofLoki('shop'),
        'owned by theirs': ownedBy(theirParent),
        'owned by both': ourParent && ownedBy(ourParent, theirParent),
        'owned by theirs, with our marks copied': { ...ofLoki(HOME), ...ownedBy(theirParent) },
        'owned by theirs, in a version that is no longer served': ownedBy({ ...tenant, apiVersion: 'example.com/v0' }),
        'owned by itself': ownedBy(made),
      }[origin];
      if (!marks) continue;
      Object.assign(made.metadata, marks);
      (origin === 'of the release' || origin === 'owned by ours' ? ours : theirs).push(made);
    }
    return { ours, theirs };
  }

  function forEveryCluster(check: (result: Awaited<ReturnType<typeof uninstall>>, shape: Shape) => void) {
    const property = fc.asyncProperty(clusters, async (shape) => {
      check(await uninstall(shape), shape);
    });
    return fc.assert(property, { seed: 20_261_227, numRuns: 400 });
  }

  async function uninstall(shape: Shape) {
    const { ours, theirs } = build(shape);
    const kube = new MemoryCluster([...ours, ...theirs]);
    const { removes, plan } = await workloadRemoval(targetOn(kube, { keepData: shape.keepData }), 'app', signal);
    return { kube, theirs, removes, warnings: await carryOut(stepsOf(plan), kube) };
  }

  test("nothing is deleted that existed before, or is someone else's", () =>
    forEveryCluster(({ kube, theirs }) => expect(kube.objects).toEqual(expect.arrayContaining(theirs))));

  test('what is deleted is what was listed', () =>
    forEveryCluster(({ kube, removes, warnings }, { installed }) => {
      const lineFor = ({ kind, metadata: { name, namespace } }: KubeObject) =>
        ({
          Namespace: `namespace ${name}`,
          CustomResourceDefinition: "monitoring's unused CRDs (1)",
          PersistentVolumeClaim: `volume ${namespace}/${name}`,
        })[kind] ?? `${kind} ${namespace}/${name}`;
      expect(removes.toSorted()).toEqual([...(installed ? ['Loki'] : []), ...kube.deleted.map(lineFor)].sort());
      expect(warnings).toEqual([]);
    }));

  test("Slipway's namespace is deleted whenever it contains no one else's objects", () =>
    forEveryCluster(({ removes, theirs }, { madeNamespace, keepData }) => {
      const isShared = theirs.some(({ metadata }) => metadata.namespace === HOME);
      expect(removes.includes(`namespace ${HOME}`)).toBe(madeNamespace && !keepData && !isShared);
    }));
});
