import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { prefetchSteps } from '../../../src/actions/install-prefetch.ts';
import { k3s } from '../../../src/distros/k3s/k3s.ts';
import { awaitedSystemImages, usesOwnContainerd } from '../../../src/distros/k3s/prefetch.ts';
import { stepsOf } from '../../../src/engine/plan.ts';
import { mergeValues, valueAt } from '../../../src/engine/values.ts';
import { imagesToStart } from '../../../src/kube/images.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

/** Each chart has one pod. Its image is the value `image`, or else is named after the chart. */
vi.mock('../../../src/kube/helm/helm.ts', () => ({
  async templateChart({ name, values }) {
    if (name === 'vpa') throw new Error('The chart cannot be downloaded');
    const image = valueAt(mergeValues(values), 'image') ?? `example.test/${name}:1`;
    return { rendered: JSON.stringify({ kind: 'Pod', metadata: { name }, spec: { containers: [{ image }] } }) };
  },
}));

function temporaryDirectory() {
  const directory = mkdtempSync(`${tmpdir()}/prefetch-`);
  onTestFinished(() => rmSync(directory, { recursive: true }));
  return directory;
}

describe('the steps', () => {
  function plan(addons: string[], { settings = {}, local = {}, takesAllImages = true, broken = '' } = {}) {
    const pulled: string[] = [];
    const puller = {
      takesAllImages,
      systemImages: async () => ['example.test/pause:1'],
      async pull(image: string) {
        if (image === broken) throw new Error('not found');
        pulled.push(image);
      },
    };
    const target = {
      settings: resolveSettings({ agentImage: 'example.test/agent:1', busyboxImage: 'none', ...settings }),
      cluster: { capabilities: { ...k3s.capabilities, ours: true } },
      local: { state: 'absent', distro: { imagePuller: () => puller }, ...local },
    };
    const { charts, images } = prefetchSteps(target as never, addons);
    const context = { signal: new AbortController().signal, progress() {} };
    return {
      steps: stepsOf([charts, images]),
      context: context as never,
      async pull() {
        await Promise.allSettled(stepsOf(images).map((step) => step.apply(context as never)));
        return pulled.map((image) => image.replace('example.test/', ''));
      },
    };
  }

  test('pull what starts first before the images of the charts, and can neither fail nor delay a run', async () => {
    const { steps, pull } = plan(['loki', 'alloy']);
    expect(steps.map(({ id, optional, speculative }) => optional && speculative && id)).toEqual([
      'component.download',
      'agent.prefetch',
      'cluster.prefetch',
    ]);
    expect(await pull()).toEqual(['agent:1', 'pause:1', 'loki:1', 'alloy:1']);
  });

  test("pull the image from the user's values, once, and not the chart's default", async () => {
    const file = `${temporaryDirectory()}/values.yaml`;
    writeFileSync(file, 'image: example.test/mine:2\n');
    const settings = { agent: false, componentValues: [`loki=${file}`, `alloy=${file}`] };
    expect(await plan(['loki', 'alloy'], { settings }).pull()).toEqual(['pause:1', 'mine:2']);
  });

  test('continue after a chart or a pull has failed', async () => {
    const { pull } = plan(['loki', 'vpa', 'cert-manager'], { broken: 'example.test/loki:1' });
    expect(await pull()).toEqual(['agent:1', 'pause:1', 'cert-manager:1']);
  });

  test('do not report success when the images of a chart could not be listed', async () => {
    const { steps, context } = plan(['vpa']);
    await expect(steps.at(-1).apply(context)).rejects.toThrow('cannot be downloaded');
  });

  test("pull no chart's image when its values or its node are not known", async () => {
    expect(await plan(['loki'], { local: { kept: {} } }).pull()).toEqual(['agent:1', 'pause:1']);
    expect(await plan(['loki'], { takesAllImages: false }).pull()).toEqual(['agent:1']);
  });

  test('do not exist on a cluster that exists, offline, or with a bundle', () => {
    for (const situation of [
      { local: { state: 'running' } },
      { local: { state: 'stopped' } },
      { settings: { offline: true } },
      { settings: { bundle: '/srv/bundle.tar', offline: false } },
    ])
      expect(plan(['loki'], situation).steps).toEqual([]);
  });
});

describe('k3s', () => {
  const options = (given = {}) =>
    new Map(Object.entries(given).map(([name, value]) => [name, [{ value, source: 'test' }]])) as never;
  const [pause, dns, storage, traefik] = [
    'docker.io/rancher/mirrored-pause:3.6',
    'docker.io/rancher/mirrored-coredns-coredns:1.12.0',
    'docker.io/rancher/local-path-provisioner:v0.0.30',
    'docker.io/rancher/mirrored-library-traefik:2.11.18',
  ];
  const list = `${[storage, dns, traefik, pause].join('\n')}\n`;

  test('pulls only the system images that its options use', () => {
    expect(awaitedSystemImages(list, options())).toEqual([pause, dns, storage]);
    expect(awaitedSystemImages(list, options({ disable: 'coredns', 'pause-image': 'mine' }))).toEqual([storage]);
    expect(awaitedSystemImages(list, options({ 'system-default-registry': 'example.test' }))).toEqual([]);
  });

  test('pulls nothing with another container runtime', () => {
    const each = [{}, { docker: 'true' }, { 'container-runtime-endpoint': '/run/crio.sock' }];
    expect(each.map((given) => usesOwnContainerd(options(given)))).toEqual([true, false, false]);
  });

  test('pulls nothing when the user has preloaded images', () => {
    const dataDir = temporaryDirectory();
    const site = { settings: resolveSettings({ dataDir }) } as never;
    mkdirSync(`${dataDir}/agent/images`, { recursive: true });
    expect(k3s.imagePuller(site)).toBeDefined();
    writeFileSync(`${dataDir}/agent/images/mine.tar`, '');
    expect(k3s.imagePuller(site)).toBeUndefined();
  });
});

test("a chart's images are those that run at its install, including the ones that its operator starts", () => {
  const workload = (kind: string, container: string, { hook = '', replicas = 1 } = {}) => `kind: ${kind}
metadata: {name: a${hook && `, annotations: {helm.sh/hook: "${hook}"}`}}
spec: {replicas: ${replicas}, template: {spec: {containers: [{${container}}]}}}`;
  const flags = [
    '--prometheus-config-reloader=a.test/reloader:1',
    '--thanos-default-base-image=a.test/thanos:1',
    '--acme-http01-solver-image=a.test/cert-manager-acmesolver:1',
  ];
  const rendered = [
    workload('Deployment', `image: a.test/operator:1, args: ${JSON.stringify(flags)}`),
    'kind: Prometheus\nmetadata: {name: a}\nspec: {image: a.test/prometheus:1}',
    workload('Job', 'image: a.test/check:1', { hook: 'post-install' }),
    workload('Job', 'image: a.test/cleanup:1', { hook: 'pre-delete' }),
    workload('CronJob', 'image: a.test/nightly:1'),
    workload('StatefulSet', 'image: a.test/unused:1', { replicas: 0 }),
    workload('Deployment', 'image: a.test/local:1, imagePullPolicy: Never'),
  ].join('\n---\n');
  expect(imagesToStart(rendered)).toEqual(
    ['check', 'operator', 'prometheus', 'reloader'].map((name) => `a.test/${name}:1`),
  );
});
