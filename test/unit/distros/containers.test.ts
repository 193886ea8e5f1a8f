import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import fc from 'fast-check';
import { create } from 'tar';
import { afterEach, describe, expect, onTestFinished, test, vi } from 'vitest';
import { parse } from 'yaml';
import { asK3dText, DOLLAR, imageOf, k3dConfig } from '../../../src/distros/containers/k3d.ts';
import { kindConfig, nodeImageOf } from '../../../src/distros/containers/kind.ts';
import { minikube, nodeSize } from '../../../src/distros/containers/minikube.ts';
import { nodeProxy } from '../../../src/distros/containers/proxy.ts';
import { isOurs, isPartlyCreated } from '../../../src/distros/containers/record.ts';
import { hostsToml } from '../../../src/distros/containers/registries.ts';
import { toolFailed } from '../../../src/distros/containers/tool.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { readImageArchive } from '../../../src/host/image-archive.ts';
import { fullImageName } from '../../../src/host/image-name.ts';
import { withoutCredentials } from '../../../src/host/proxy.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const signal = new AbortController().signal;
const site = (given = {}, facts = {}) =>
  ({
    name: 'pipeops',
    key: 'kind-pipeops',
    settings: resolveSettings({ podCidr: '10.44.0.0/16', serviceCidr: '10.45.0.0/16', ...given }),
    facts: { os: 'linux', ...facts },
    receipt: Receipt.unsaved(),
  }) as never;

function scratchDirectory() {
  const directory = mkdtempSync(join(tmpdir(), 'slipway-test-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  return directory;
}

function file(text: string, name = 'config.yaml', directory = scratchDirectory()) {
  writeFileSync(join(directory, name), text);
  return join(directory, name);
}

afterEach(() => vi.unstubAllEnvs());

describe('ownership', () => {
  test.each([
    { marked: true, details: undefined, ours: true, halfMade: false },
    { marked: true, details: { finished: true }, ours: true, halfMade: false },
    { marked: true, details: { finished: false }, ours: true, halfMade: true },
    { marked: true, details: { unreadable: 1 }, ours: true, halfMade: false },
    { marked: false, details: { finished: false }, ours: false, halfMade: false },
    { marked: undefined, details: undefined, ours: false, halfMade: false },
    { marked: undefined, details: { finished: false }, ours: true, halfMade: true },
  ])('marked $marked, recorded as $details', async ({ marked, details, ours, halfMade }) => {
    const here = site();
    if (details) await here.receipt.record({ kind: 'cluster', id: here.key, scope: 'cluster', details });
    expect([isOurs(here, { marked }), isPartlyCreated(here, { marked })]).toEqual([ours, halfMade]);
  });
});

describe('kind', () => {
  test("the user's nodes are kept, filled up to --workers, and all get the volume directory", () => {
    const distroConfig = file(`networking: {ipFamily: ipv4}
nodes:
- {role: worker, image: theirs, extraMounts: [{hostPath: /src, containerPath: /src}]}`);
    const { networking, nodes } = kindConfig(site({ distroConfig, workers: 2, nodeImage: 'ours' }), {
      http: 1,
      https: 2,
    });
    expect(networking).toMatchObject({ apiServerAddress: '127.0.0.1', podSubnet: '10.44.0.0/16', ipFamily: 'ipv4' });
    expect(nodes.map(({ role, image, extraPortMappings }) => [role, image, extraPortMappings.length])).toEqual([
      ['control-plane', 'ours', 2],
      ['worker', 'theirs', 0],
      ['worker', 'ours', 0],
    ]);
    expect(nodes[1].extraMounts[0].hostPath).toBe('/src');
    for (const { extraMounts } of nodes) expect(JSON.stringify(extraMounts)).toContain('volumes/kind-pipeops');
  });

  test('nodes that are not a list are refused with their line', () => {
    expect(() => kindConfig(site({ distroConfig: file('name: x\nnodes: 3') }))).toThrow(/line 2: nodes is not a list/);
  });

  test('a version names an image only if it is exact', () => {
    const image = (kubernetesVersion) => nodeImageOf(resolveSettings({ kubernetesVersion }));
    expect([image('v1.33.4+k3s1'), image('stable')]).toEqual(['kindest/node:v1.33.4', undefined]);
    expect(() => image('v1.33')).toThrow(/exact version/);
  });
});

describe('k3d', () => {
  const chosen = { apiPort: 6443, proxy: {} };

  test('any text survives the expansion of variables', () => {
    const expand = (text: string) =>
      text.replace(/\$(?:\{(\w+)\}|(\w+|.))/g, (_, braced, bare) => DOLLAR[braced ?? bare] ?? '');
    const texts = fc.array(fc.constantFrom('$', '$HOME', '{', '}', 'no', '"', '\\', ' ', '#', '\n', '0'));
    fc.assert(
      fc.property(texts, (parts) => {
        expect(parse(expand(asK3dText({ text: parts.join('') })), { version: '1.1' }).text).toBe(parts.join(''));
      }),
      { seed: 1 },
    );
  });

  test("the user's lists add to ours, and cannot rename the cluster or reach their kubeconfig", () => {
    const distroConfig = file(`metadata: {name: other}
volumes: [{volume: "/src:/src"}]
options:
  kubeconfig: {updateDefaultKubeconfig: true}
  k3s: {extraArgs: [{arg: --debug}]}`);
    const { metadata, volumes, options } = k3dConfig(
      site({ distroConfig, ingress: false, metricsServer: false }),
      chosen,
    );
    expect([metadata.name, options.kubeconfig.updateDefaultKubeconfig, volumes.length]).toEqual(['pipeops', false, 2]);
    expect(options.k3s.extraArgs.map(({ arg }) => arg)).toEqual([
      '--cluster-cidr=10.44.0.0/16',
      '--service-cidr=10.45.0.0/16',
      '--disable=traefik',
      '--disable=metrics-server',
      '--debug',
    ]);
  });

  test("the bundled Traefik is disabled when the agent's auto-install would replace it", () => {
    const disables = (given) => asK3dText(k3dConfig(site(given), chosen)).includes('--disable=traefik');
    expect([{}, { autoInstall: true }, { autoInstall: true, agent: false }].map(disables)).toEqual([
      false,
      true,
      false,
    ]);
  });

  test.each([
    ['v1.34.3+k3s2', 'rancher/k3s:v1.34.3-k3s2'],
    ['v1.34.3', 'rancher/k3s:v1.34.3-k3s1'],
    ['v1.34', '+v1.34'],
    ['stable', '+stable'],
  ])('%s is %s', (kubernetesVersion, image) => expect(imageOf(resolveSettings({ kubernetesVersion }))).toBe(image));
});

describe('minikube', () => {
  const big = { cpus: 20, memoryMb: 40_000 };
  const small = { cpus: 2, memoryMb: 4000 };
  test.each([
    [{}, big, big, [20, 40_000]],
    [{ environment: 'dev' }, big, big, [8, 18_000]],
    [{ environment: 'staging' }, big, big, [13, 24_000]],
    [{ environment: 'production' }, big, big, [19, 30_000]],
    [{ environment: 'dev' }, small, small, [2, 4000]],
    [{ environment: 'production' }, big, small, [2, 4000]],
    [{ environment: 'dev', workers: 2 }, big, big, [8, 6000]],
    [{ environment: 'dev', minikubeCpus: 3, minikubeMemory: 'max' }, big, big, [3, 40_000]],
  ])('sizes %j', (given, host, available, [cpus, memoryMb]) => {
    expect(nodeSize(resolveSettings(given), host, available)).toEqual({ cpus, memoryMb });
  });

  test('refuses --distro-config while planning', () => {
    expect(() => minikube.create(site({ distroConfig: '/any' }))).toThrow(/no configuration file/);
  });
});

describe('proxies and registries', () => {
  function setProxy(address: string) {
    for (const name of ['HTTP_PROXY', 'HTTPS_PROXY', 'NO_PROXY']) {
      for (const spelling of [name, name.toLowerCase()]) vi.stubEnv(spelling, '');
    }
    vi.stubEnv('https_proxy', address);
    vi.stubEnv('NO_PROXY', 'corp.example');
  }

  test("the cluster's own traffic is exempt, beside the user's exemptions", async () => {
    setProxy('proxy.example:3128');
    const proxy = await nodeProxy(site(), signal, ['server-0']);
    expect(proxy.HTTPS_PROXY).toBe('http://proxy.example:3128');
    expect(proxy.NO_PROXY.split(',')).toEqual(
      expect.arrayContaining(['corp.example', '10.44.0.0/16', '10.45.0.0/16', '172.16.0.0/12', '.svc', 'server-0']),
    );
  });

  test("on macOS a loopback proxy gets the virtual machine's name for the host", async () => {
    setProxy('http://ana:secret@127.0.0.1:8080');
    const proxy = await nodeProxy(site({}, { os: 'darwin' }), signal);
    expect(proxy.HTTPS_PROXY).toBe('http://ana:secret@host.docker.internal:8080');
    expect(withoutCredentials(proxy).HTTPS_PROXY).toBe('http://host.docker.internal:8080');
  });

  test("a mirror's path is a prefix of the repositories", () => {
    expect(hostsToml({ registryMirror: 'https://mirror.example/cache' })).toContain(
      '"https://mirror.example/v2/cache"',
    );
  });

  test.each([
    ['busybox', 'docker.io/library/busybox:latest'],
    ['team/app:1', 'docker.io/team/app:1'],
    ['localhost:5000/app', 'localhost:5000/app:latest'],
    ['ghcr.io/team/app@sha256:0', 'ghcr.io/team/app@sha256:0'],
  ])('%s is %s', (short, full) => expect(fullImageName(short)).toBe(full));
});

describe('image archives', () => {
  const imagesInArchive = async (path: string) => (await readImageArchive(path)).images.map(({ name }) => name);

  function archive(name: string, content: unknown, gzip = false) {
    const cwd = scratchDirectory();
    file(JSON.stringify(content), name, cwd);
    create({ file: join(cwd, 'image.tar'), cwd, gzip, sync: true }, [name]);
    return join(cwd, 'image.tar');
  }

  test("Docker's and OCI ones give their names", async () => {
    expect(
      await imagesInArchive(archive('manifest.json', [{ Config: 'config.json', RepoTags: ['app:1'] }], true)),
    ).toEqual(['docker.io/library/app:1']);
    const index = { manifests: [{ annotations: { 'io.containerd.image.name': 'ghcr.io/team/app:2' } }] };
    expect(await imagesInArchive(archive('index.json', index))).toEqual(['ghcr.io/team/app:2']);
  });

  test.each([
    [() => '/no/such.tar', /does not exist/],
    [() => file('FROM scratch'), /as an image archive/],
    [() => archive('notes.json', {}), /neither a manifest/],
    [() => archive('manifest.json', [{ Config: 'config.json', RepoTags: null }]), /has a name/],
  ])('anything else is refused: %#', (path, message) => expect(imagesInArchive(path())).rejects.toThrow(message));
});

test.each([
  ['ERROR: failed to create cluster: could not find a log line that matches "Reached target"', 'node-did-not-boot'],
  ['Bind for 127.0.0.1:6443 failed: port is already allocated\nCluster creation FAILED', 'port-taken'],
  ['error: error execution phase wait-control-plane: failed while waiting', 'control-plane-not-healthy'],
  ['FATA runtime failed to list nodes', 'runtime-unreachable'],
  ['running kind with rootless provider requires cgroup v2', 'rootless-cgroups'],
  ['X Exiting due to K8S_DOWNGRADE_UNSUPPORTED: Unable to safely downgrade', 'version-unsupported'],
  ['something new', 'command-failed'],
])('"%s" is %s', (stderr, code) => {
  expect(toolFailed(['tool'], { code: 1, stdout: '', stderr })).toMatchObject({ code, evidence: stderr });
});
