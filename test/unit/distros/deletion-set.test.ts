import { existsSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { deletionSet, describePaths, type Footprint } from '../../../src/distros/k3s/deletion-set.ts';
import { listPrior, listShared } from '../../../src/distros/k3s/ownership.ts';
import { removeTree } from '../../../src/host/delete.ts';

const RUNS = { seed: 20_261_227, numRuns: 60 };
const PVC = 'pvc-0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f_shop_orders';
const NODE_FILES = [
  '/var/lib/kubelet/pods/one/etc-hosts',
  '/run/k3s/containerd/state',
  '/run/flannel/subnet.env',
  '/var/lib/cni/networks/cbr0/lock',
  '/etc/rancher/node/password',
];
const K3S_FILES = [
  ...NODE_FILES,
  '/etc/rancher/k3s/k3s.yaml',
  '/mnt/agent/containerd/meta.db',
  '/mnt/agent/client-kubelet.key',
  '/mnt/agent/etc/containerd/config.toml',
  '/mnt/agent/images/slipway-k3s.0123.tar.zst',
  `/mnt/data/${'ab'.repeat(32)}/bin/k3s`,
  '/mnt/server/db/state.db',
  '/mnt/server/manifests/coredns.yaml',
  `/mnt/storage/${PVC}/rows`,
];
const PLACES = ['', '/agent', '/agent/images', '/agent/etc/containerd', '/data', '/server/manifests', '/storage'];

const filesIn = (directories: string[], names: string[]) =>
  fc.array(fc.tuple(fc.constantFrom(...directories), fc.constantFrom(...names)).map((parts) => `${parts.join('/')}/f`));
/** Under names that k3s never gives. */
const usersFiles = filesIn(
  [...PLACES.map((place) => `/mnt${place}`), '/etc/rancher/k3s', '/var/lib/cni/networks'],
  ['images', 'manifests', 'my photos', 'podman', 'pvc-notes'],
);
/** Also under the very names that it gives, as another Kubernetes leaves them. */
const anyFiles = fc
  .tuple(usersFiles, fc.subarray(K3S_FILES), filesIn(['/var/lib/kubelet', '/mnt/server'], ['pods', 'db', 'pki']))
  .map((lists) => lists.flat());
const marks = fc.constantFrom('installed', 'removing', 'configured', 'none');

/** Installs over `earlier` and removes again, in a real tree. */
async function installAndRemove(earlier: string[], facts: Partial<Footprint>, { isNoted = true, later = [] } = {}) {
  const root = mkdtempSync(join(tmpdir(), 'deletion-'));
  const write = (paths: string[]) => {
    for (const path of paths) {
      mkdirSync(dirname(root + path), { recursive: true });
      writeFileSync(root + path, path);
    }
  };
  try {
    write(earlier);
    const before = isNoted ? await listPrior('/mnt', root) : undefined;
    write([...K3S_FILES, ...later]);
    const listings = await listShared('/mnt', root);
    const host = { dataDir: '/mnt', role: 'server', mark: 'installed', hasOtherKubelet: false, programs: [], own: [] };
    const set = deletionSet({ ...host, listings, ...facts } as Footprint, before);
    const recorded = set.removes.map((path) => root + path);
    for (const path of recorded) await removeTree(path, { recorded });
    const all = [...new Set([...earlier, ...K3S_FILES, ...later])];
    return { set, all, left: all.filter((path) => existsSync(root + path)) };
  } finally {
    rmSync(root, { recursive: true });
  }
}

/** The paths that a reader of the list is told of. */
const read = (lines: string[]) =>
  lines.flatMap((line) => {
    const [, directory, names] = /^in (.*): (.*)$/.exec(line) ?? [];
    return directory ? names.split(', ').map((name) => `${directory}/${name}`) : line;
  });
const covered = (files: string[], lines: string[]) =>
  files.filter((file) => read(lines).some((path) => `${file}/`.startsWith(`${path}/`)));

test('nothing that existed before Slipway is deleted', () =>
  fc.assert(
    fc.asyncProperty(anyFiles, marks, async (earlier, mark) => {
      expect((await installAndRemove(earlier, { mark })).left).toEqual(expect.arrayContaining(earlier));
    }),
    RUNS,
  ));

test('exactly what is listed for removal is deleted, and what is listed as kept is kept', () =>
  fc.assert(
    fc.asyncProperty(anyFiles, marks, fc.boolean(), fc.boolean(), async (earlier, mark, isNoted, hasOtherKubelet) => {
      const { set, all, left } = await installAndRemove(earlier, { mark, hasOtherKubelet }, { isNoted });
      expect(read(describePaths(set.removes)).sort()).toEqual(set.removes.toSorted());
      expect(covered(all, describePaths(set.removes))).toEqual(all.filter((path) => !left.includes(path)));
      expect(covered(all, describePaths(set.keeps))).toEqual(left);
    }),
    RUNS,
  ));

test("with or without a record, all of k3s's files are deleted, and only those", () =>
  fc.assert(
    fc.asyncProperty(usersFiles, fc.boolean(), async (earlier, isNoted) => {
      expect((await installAndRemove(earlier, {}, { isNoted })).left).toEqual([...new Set(earlier)]);
    }),
    RUNS,
  ));

test("a `storage` or `data` that the user creates later in their own directory is not k3s's", async () => {
  const later = ['/mnt/storage/images/disk', '/mnt/data/ledger'];
  expect((await installAndRemove(['/mnt/photo'], {}, { later })).left).toEqual(['/mnt/photo', ...later]);
});

test("a network that Podman has created since the install is not k3s's", async () => {
  const later = ['/var/lib/cni/networks/podman/10.88.0.2'];
  expect((await installAndRemove([], {}, { later })).left).toEqual(later);
});

test('the list includes files that a starting k3s creates after the list was shown', () => {
  const host = { dataDir: '/mnt', role: 'server', mark: 'installed', listings: {}, programs: [], own: [] };
  const made = NODE_FILES.filter((path) => !path.startsWith('/etc/'));
  expect(covered(made, deletionSet(host as Footprint, []).removes)).toEqual(made);
});

test('a receipt alone allows no deletion', async () => {
  const { set, left } = await installAndRemove([], { mark: 'none', programs: ['/usr/local/bin/k3s'] });
  expect(set).toMatchObject({ removes: [], ownsNode: false });
  expect(left).toEqual(K3S_FILES);
});

test.for([{ hasOtherKubelet: true }, { mark: 'configured' as const }])(
  "with %o, the node's directories are another Kubernetes'",
  async (facts) => {
    const { set, left } = await installAndRemove([], facts);
    expect(set.ownsNode).toBe(false);
    expect(left).toEqual(NODE_FILES);
  },
);
