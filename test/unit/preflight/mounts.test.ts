import fc from 'fast-check';
import { expect, test } from 'vitest';
import { mountOf, parseMounts } from '../../../src/host/facts/disks.ts';

const asKernelWrites = (text: string) =>
  text.replace(/[ \t\n\\]/g, (character) => `\\${character.charCodeAt(0).toString(8).padStart(3, '0')}`);

test('any mount table is parsed into its paths and file systems', () => {
  const text = fc.string({ unit: fc.constantFrom(' ', '\t', '\n', '\r', '\\', '040', '134', '-', 'a', 'é', '/') });
  const path = text.map((name) => `/${name}`);
  const mount = fc.record({ path, root: path, source: text, fsType: fc.constantFrom('ext4', 'fuse.sshfs') });
  const tags = fc.subarray(['shared:1', 'master:2', 'unbindable']);
  fc.assert(
    fc.property(fc.array(fc.tuple(mount, tags)), (table) => {
      const lines = table.map(([{ root, path, fsType, source }, optional]) =>
        ['36', '35', '98:0', root, path, 'rw,noatime', ...optional, '-', fsType, source, 'rw']
          .map(asKernelWrites)
          .join(' '),
      );
      expect(parseMounts(`${lines.join('\n')}\n`)).toEqual(
        table.map(([{ root, path, fsType }]) => ({ path, device: '98:0', root, fsType, options: ['rw', 'noatime'] })),
      );
    }),
    { seed: 47, numRuns: 500 },
  );
});

test('a path lies on the deepest mount above it, and on the last of two there', () => {
  const mounts = parseMounts(
    ['/ rw - ext4', '/var/lib rw - xfs', '/var/lib rw - nfs4', '/var/li rw - tmpfs']
      .map((end) => `1 0 8:1 / ${end} x rw`)
      .join('\n'),
  );
  expect(mountOf('/var/lib/rancher', mounts)?.fsType).toBe('nfs4');
  expect(mountOf('/var/library', mounts)?.fsType).toBe('ext4');
});
