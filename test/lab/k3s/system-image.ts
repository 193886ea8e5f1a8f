// One small busybox image plays all of k3s's system images.
import { execFileSync } from 'node:child_process';
import { copyFileSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { sha256 } from './pki.ts';

export const IMAGES = {
  pause: 'docker.io/rancher/mirrored-pause:3.6',
  coredns: 'docker.io/rancher/mirrored-coredns-coredns:1.13.1',
  busybox: 'docker.io/rancher/mirrored-library-busybox:1.37.0',
};
/** Only the airgap archives hold this one, so it shows that they were imported. */
export const AIRGAP_ONLY = 'docker.io/rancher/local-path-provisioner:v0.0.32';

const LIBRARIES = ['libc.so.6', 'libdl.so.2', 'libpthread.so.0', 'libresolv.so.2'];
const tar = (directory, ...names) =>
  execFileSync('tar', ['-C', directory, '--sort=name', '--mtime=@0', '--owner=0', '--group=0', '-c', ...names], {
    maxBuffer: 2 ** 28,
  });

/** Puts busybox, and what conda-forge's programs need to start, from the host files at `root` into `directory`. */
export function addBusybox(root, directory) {
  const copy = (from, to) => {
    mkdirSync(dirname(join(directory, to)), { recursive: true });
    copyFileSync(join(root, from), join(directory, to));
  };
  copy('usr/bin/busybox', 'bin/busybox');
  const applets = execFileSync(join(root, 'usr/bin/busybox'), ['--list'], { encoding: 'utf8' }).trim().split('\n');
  for (const applet of applets.filter((name) => name !== 'busybox'))
    symlinkSync('busybox', join(directory, 'bin', applet));
  execFileSync('install', ['-d', '-m', '1777', join(directory, 'tmp')]);
  return copy;
}

export function inScratchDirectory(work) {
  const directory = mkdtempSync(join(tmpdir(), 'standin-'));
  try {
    return work(directory);
  } finally {
    rmSync(directory, { recursive: true });
  }
}

/** An image archive, made from the host files at `root`. */
export const systemImageArchive = (root, names) =>
  inScratchDirectory((work) => {
    const copy = addBusybox(root, join(work, 'fs'));
    copy('usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2', 'lib64/ld-linux-x86-64.so.2');
    // The published busybox has its loader here.
    copy('usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2', 'lib/ld-linux-x86-64.so.2');
    for (const name of LIBRARIES) copy(`usr/lib/x86_64-linux-gnu/${name}`, `lib/x86_64-linux-gnu/${name}`);
    writeFileSync(join(work, 'layer.tar'), tar(join(work, 'fs'), '.'));
    const config = {
      architecture: 'amd64',
      os: 'linux',
      rootfs: { type: 'layers', diff_ids: [`sha256:${sha256(readFileSync(join(work, 'layer.tar')))}`] },
      config: { Env: ['PATH=/bin'], Cmd: ['sh', '-c', 'trap exit TERM INT; sleep 2147483647 & wait'] },
    };
    writeFileSync(join(work, 'config.json'), JSON.stringify(config));
    writeFileSync(
      join(work, 'manifest.json'),
      JSON.stringify([{ Config: 'config.json', RepoTags: names, Layers: ['layer.tar'] }]),
    );
    return tar(work, 'manifest.json', 'config.json', 'layer.tar');
  });
