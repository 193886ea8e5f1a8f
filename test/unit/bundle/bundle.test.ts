import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { fitCluster, requireK3s, withBundleVersions } from '../../../src/bundle/contents.ts';
import { requireArch, unpack, verifyBundle } from '../../../src/bundle/open.ts';
import { writeArchive } from '../../../src/host/archive.ts';
import { makeScratch } from '../../../src/host/delete.ts';
import { imagesNeededBy } from '../../../src/kube/images.ts';
import { alwaysPulls, withoutPulls } from '../../../src/kube/pull-policy.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const FIXTURE = join(import.meta.dirname, '../../fixtures/bundle/format-1.tar.gz');
const { signal } = new AbortController();
const bundle = await verifyBundle(FIXTURE, signal);
const { path: directory, remove } = makeScratch(join(tmpdir(), 'bundle-'));
afterAll(remove);

const sha256 = (text: string) => createHash('sha256').update(text).digest('hex');
const coded = (code: string, text = '') => expect.objectContaining({ code, message: expect.stringContaining(text) });

/** A bundle whose one file is listed as `listed` and holds `text`. */
async function bundleOf(name: string, { listed = 'sound', text = listed, ...fields } = {}) {
  const files = [{ kind: 'system-images', name, size: listed.length, sha256: sha256(listed) }];
  const path = join(directory, 'made.tar.gz');
  const manifest = { name: 'bundle.json', text: JSON.stringify({ ...bundle, files, ...fields }) };
  await writeArchive(path, [manifest, { name, text }], { signal });
  return path;
}

test('format 1 is read, and only the requested files are extracted', async () => {
  expect(bundle).toMatchObject({ arch: 'amd64', k3s: 'v1.34.3+k3s1', agent: { image: 'example.com/agent:latest' } });
  expect(bundle.files.map(({ kind }) => kind)).toEqual(['download', 'image', 'system-images', 'program']);
  await unpack(FIXTURE, bundle, bundle.files.slice(0, 1), join(directory, 'one'), signal);
  expect(readdirSync(join(directory, 'one'), { recursive: true })).toEqual(['downloads', 'downloads/0-k3s']);
  expect(readFileSync(join(directory, 'one/downloads/0-k3s'), 'utf8')).toBe('a stand-in for k3s\n');
});

describe('is refused:', () => {
  const refusal = async (path: string | Promise<string>) => verifyBundle(await path, signal).catch((error) => error);

  test('a file that differs from its digest', async () => {
    expect(await refusal(bundleOf('images/a', { text: 'sOund' }))).toEqual(coded('archive-damaged', 'digest'));
  });

  test('a truncated copy', async () => {
    writeFileSync(join(directory, 'cut'), readFileSync(FIXTURE).subarray(0, -40));
    expect(await refusal(join(directory, 'cut'))).toEqual(coded('archive-damaged'));
  });

  test.each(['../outside', 'images/../../outside', `${directory}/outside`])('the path %#', async (name) => {
    expect(await refusal(bundleOf(name))).toEqual(coded('archive-damaged', 'points outside'));
  });

  test('a newer format', async () => {
    expect(await refusal(bundleOf('images/a', { format: 2 }))).toEqual(coded('bundle-too-new'));
  });

  test('a directory, or no file', async () => {
    expect(await refusal(directory)).toEqual(coded('file-unreadable', 'not a regular file'));
    expect(await refusal(join(directory, 'none'))).toEqual(coded('file-unreadable', 'does not exist'));
  });

  test('a bundle that was replaced after its check, of which nothing is kept', async () => {
    const path = await bundleOf('downloads/0-k3s');
    await expect(unpack(path, bundle, bundle.files, join(directory, 'two'), signal)).rejects.toEqual(
      coded('bundle-changed'),
    );
    expect(readdirSync(directory)).not.toContain('two');
  });

  test('another CPU, distribution or k3s', () => {
    expect(() => requireArch(bundle, 'arm64')).toThrow(coded('bundle-wrong-arch'));
    expect(() => requireK3s(resolveSettings({ clusterType: 'kind' }))).toThrow(coded('bundle-unsuitable'));
    expect(() => withBundleVersions(bundle, { kubernetesVersion: 'v1.34.30' })).toThrow(coded('bundle-lacks'));
    expect(withBundleVersions(bundle, { kubernetesVersion: 'v1.34' }).kubernetesVersion).toBe('v1.34.3+k3s1');
  });
});

describe('a component that a bundle does not contain', () => {
  const fitted = async (given: object, isNew: boolean) => {
    const settings = resolveSettings(withBundleVersions(bundle, given));
    return { ...settings, ...(await fitCluster(bundle, settings, { isNew, ours: true })) };
  };

  test('is not installed on a new cluster, unless it is asked for', async () => {
    expect(await fitted({}, true)).toMatchObject({ monitoring: false, vpa: false, ingress: undefined, offline: true });
    await expect(fitted({ monitoring: true }, true)).rejects.toEqual(coded('bundle-lacks', 'kube-prometheus-stack'));
    await expect(fitted({ agentImage: 'example.com/agent:2' }, true)).rejects.toEqual(coded('bundle-lacks', 'agent:2'));
    await expect(fitted({ app: ['kleym'] }, true)).rejects.toEqual(coded('bundle-lacks', 'kleym'));
  });

  test('is never turned off on a cluster that may be running it', async () => {
    await expect(fitted({}, false)).rejects.toEqual(coded('bundle-lacks'));
  });
});

const object = (kind: string, spec: object) => ({ apiVersion: 'v1', kind, metadata: { name: 'one' }, spec });
const pod = (...containers: object[]) => object('Deployment', { template: { spec: { containers } } });

test('images are found in pods, custom resources, flags and variables, under the names that a node looks up', () => {
  const digest = `sha256:${sha256('an image')}`;
  const operator = {
    image: `example.com/operator:1@${digest}`,
    args: [
      '--prometheus-config-reloader=example.com/reloader:1',
      '--thanos-default-base-image=example.com/thanos:1',
      ...['--solver-image', 'example.com/solver:1', '--image-pull-policy=Always', '--upstream=example.com/path:80'],
    ],
    env: [{ name: 'RELATED_IMAGE_PROXY', value: 'localhost:5000/proxy:1' }, { name: 'IMAGE_SECRET' }],
  };
  const objects = [
    pod(operator, { image: 'busybox' }),
    object('Prometheus', { image: 'prom/prometheus:3' }),
    object('CustomResourceDefinition', { example: { image: 'example.com/never:1' } }),
  ];
  expect(imagesNeededBy(objects)).toEqual([
    'docker.io/library/busybox:latest',
    'docker.io/prom/prometheus:3',
    `example.com/operator@${digest}`,
    'example.com/reloader:1',
    'example.com/solver:1',
    'localhost:5000/proxy:1',
  ]);
});

test.each([
  [{ image: 'a' }, 'IfNotPresent'],
  [{ image: 'host:5000/a' }, 'IfNotPresent'],
  [{ image: 'a:latest' }, 'IfNotPresent'],
  [{ image: 'a:1', imagePullPolicy: 'Always' }, 'IfNotPresent'],
  [{ image: 'a:latest', imagePullPolicy: 'Never' }, 'Never'],
  [{ image: 'a:1' }, undefined],
  [{ image: 'a:latest@sha256:0' }, undefined],
])('offline, the container %j has the pull policy %s', (container, imagePullPolicy) => {
  expect(withoutPulls([pod(container)])).toEqual([pod({ ...container, imagePullPolicy })]);
  expect(alwaysPulls([pod(container)])).toBe(container.imagePullPolicy !== imagePullPolicy);
});
