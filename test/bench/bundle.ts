// Measures Slipway's peak memory while it creates and installs a bundle. The peak must not grow with the bundle.
import { randomBytes } from 'node:crypto';
import { appendFileSync, mkdtempSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { sha256, sha256File } from '../lab/build/cache.ts';
import type { Host, Lab } from '../lab/index.ts';
import { type Row, seconds } from './measure.ts';

const BUNDLE = '/srv/bundle.tar.gz';
const CHUNK = 10e6;
/** The size of a bundle without the filler image: Slipway, Helm and the k3s stand-in. */
const BARE = 60e6;

/** Pushes an image with one layer of random bytes. Nothing imports it. */
async function pushFiller(lab: Lab, name: string, size: number, directory: string) {
  const file = join(directory, name);
  for (let written = 0; written < size; written += CHUNK) appendFileSync(file, randomBytes(CHUNK));
  const digest = `sha256:${await sha256File(file)}`;
  const config = JSON.stringify({ architecture: 'amd64', os: 'linux', rootfs: { type: 'layers', diff_ids: [digest] } });
  await lab.registry.push(`example.com/${name}:1`, { config, layers: [{ file, digest, size }] });
}

/** Publishes a k3s release whose script fails, so that an install stops once the bundle is unpacked. */
async function publishFailingK3s(lab: Lab) {
  const version = 'v1.34.998+k3s1';
  const [release, tree] = [
    `github.com/k3s-io/k3s/releases/download/${version}`,
    `raw.githubusercontent.com/k3s-io/k3s/${version}`,
  ];
  const [script, images] = ['exit 1\n', 'k3s-airgap-images-amd64.tar.zst'];
  await lab.mirror.publish({
    [`${release}/k3s`]: script,
    [`${release}/${images}`]: script,
    [`${release}/sha256sum-amd64.txt`]: `${sha256(script)}  k3s\n${sha256(script)}  ${images}\n`,
    [`${tree}/install.sh`]: script,
    [`${tree}/install.sh.sha256sum`]: `${sha256(script)}  install.sh\n`,
  });
  return version;
}

/** Reads Slipway's peak memory from the kernel until the process exits. */
async function measured(host: Host, args: string, env: object) {
  const took = await seconds(
    host,
    `${host.slipwayPath} ${args} --json >/run/result & pid=$!
    while grep VmHWM /proc/$pid/status; do sleep 0.1; done >/run/peaks; wait $pid || true`,
    { env },
  );
  const peakMb = (Number(/\d+/.exec(await host.must('tail -n 1 /run/peaks'))[0]) * 1024) / 1e6;
  return { took, peakMb, result: JSON.parse(await host.read('/run/result')) };
}

export async function bundle(lab: Lab): Promise<Row[]> {
  const env = { ...lab.settings, K3S_VERSION: await publishFailingK3s(lab) };
  const directory = mkdtempSync('/var/tmp/slipway-bench-');
  const rows: Row[] = [];
  try {
    for (const size of [200e6, 2e9]) {
      await pushFiller(lab, `filler-${size}`, size - BARE, directory);
      const host = await lab.host('bare');
      const made = await measured(
        host,
        `bundle create --no-agent --extra-image example.com/filler-${size}:1 -o ${BUNDLE}`,
        env,
      );
      if (!made.result.ok) throw new Error(JSON.stringify(made.result.error));
      await host.must('rm -rf /var/cache/slipway');
      const used = await measured(host, `install --no-agent --bundle ${BUNDLE}`, env);
      if (!used.result.steps.some(({ id, outcome }) => id === 'bundle.images' && outcome === 'changed'))
        throw new Error(JSON.stringify(used.result.error));
      const megabytes = Number(await host.must(`stat -c %s ${BUNDLE}`)) / 1e6;
      rows.push({
        work: `Verifying and unpacking a ${megabytes.toFixed(0)} MB bundle`,
        slipway: used.took,
        baseline: await seconds(host, `sha256sum ${BUNDLE} && mkdir /srv/out && tar -xzf ${BUNDLE} -C /srv/out`),
        target: 2,
        note: `${used.peakMb.toFixed(0)} MB of memory, and ${made.peakMb.toFixed(0)} MB to make it; the target is 200`,
      });
      await host.destroy();
    }
  } finally {
    rmSync(directory, { recursive: true });
  }
  return rows;
}
