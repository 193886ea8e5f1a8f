import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { claimSpec, idlePod, workspace } from '../e2e/support/volumes.ts';
import { giveRestic } from '../lab/backups.ts';
import { type Lab, waitFor } from '../lab/index.ts';
import { releasedSlipway } from '../lab/released.ts';
import { median, type Row, seconds } from './measure.ts';

const MEGABYTES = Number(process.env.SLIPWAY_BENCH_MB ?? 2000);
const ROUNDS = Number(process.env.SLIPWAY_BENCH_ROUNDS ?? 5);
const RELEASED = '/opt/lab/bin/released';
const BEAT = 'while :; do read now _ </proc/uptime; echo $now >>/data/beat; sleep 0.05; done';

/** Each layout creates the data, and overwrites 1% of it with random bytes. */
const LAYOUTS = {
  'in files of 1 MB': {
    make: `head -c ${MEGABYTES}MB /dev/urandom | split -b 1MB -d -a 5`,
    change: `for file in $(ls | shuf -n ${Math.ceil(MEGABYTES / 100)}); do head -c 1MB /dev/urandom >$file; done`,
  },
  'in one file': {
    make: `head -c ${MEGABYTES}MB /dev/urandom >file`,
    change: `for at in $(shuf -i 0-${MEGABYTES - 1} -n ${Math.ceil(MEGABYTES / 100)}); do
      dd if=/dev/urandom of=file bs=1MB count=1 seek=$at iflag=fullblock conv=notrunc status=none; done`,
  },
};

/**
 * Slipway and plain restic each have a repository on the host's disk, and back up the same change in alternating order.
 * A pod records the time on the volume every 50 ms. Its longest gap is how long it was frozen or stopped.
 */
export async function backup(lab: Lab): Promise<Row[]> {
  const host = await lab.host('server');
  const restic = await giveRestic(host);
  await host.write(RELEASED, await readFile(join(await releasedSlipway(), 'dist/slipway')), { mode: 0o755 });
  const options = { env: { ...lab.settings, RESTIC_PASSWORD: 'benchmark' } };
  await host.must(`${RELEASED} install --no-agent`, options);
  const shop = workspace(host, 'shop');
  await shop.apply('v1', 'Namespace', 'shop');
  await shop.apply('v1', 'PersistentVolumeClaim', 'data', claimSpec);
  await shop.mount('data', { containers: [{ ...idlePod().containers[0], command: ['sh', '-c', BEAT] }] });
  await shop.inPod('data', 'true');
  const volume = await shop.pathOf('data');
  const inData = { cwd: `${volume}/files` };

  const beats = async () => (await host.read(`${volume}/beat`)).trim().split('\n').map(Number);
  const timed = async (script: string) => {
    const from = (await beats()).length - 1;
    const took = await seconds(host, script, options);
    const ended = Number.parseFloat(await host.read('/proc/uptime'));
    const all = await waitFor(() => beats().then((times) => times.at(-1) > ended && times.slice(from)));
    return { took, gap: Math.max(...all.slice(1).map((time, index) => time - all[index])) };
  };
  /** The peak memory of Slipway's own process, without restic. Measuring it costs time, so that run is not timed. */
  let peakMb = 0;
  const watched = (script: string) => `${script} & pid=$!
    while line=$(grep -s VmHWM /proc/$pid/status); do echo $line >/run/peak; sleep 0.05; done; wait $pid`;
  const notePeak = async () => {
    peakMb = Math.max(peakMb, (Number(/\d+/.exec(await host.read('/run/peak'))[0]) * 1024) / 1e6);
  };

  const rows: Row[] = [];
  const contenders = {
    slipway: `${host.slipwayPath} backup --repository /srv/slipway`,
    bare: `${restic} -r /srv/bare backup ${volume} /var/lib/rancher/k3s/server/db`,
  };
  for (const [layout, { make, change }] of Object.entries(LAYOUTS)) {
    await host.must(`rm -rf /srv/{slipway,bare} ${inData.cwd}; mkdir ${inData.cwd}`);
    await host.must(make, inData);
    // restic sets the cost of key derivation from the current CPU speed, so both repositories get the same key.
    await host.must(`${restic} -r /srv/bare init; cp -a /srv/bare /srv/slipway`, options);
    await host.must(`${contenders.bare}; ${watched(contenders.slipway)}`, options);
    await notePeak();
    const runs = { slipway: [], bare: [] };
    for (let round = 0; round < ROUNDS; round++) {
      await host.must(`${change}; sync -f .`, inData);
      for (const name of round % 2 ? ['bare', 'slipway'] : ['slipway', 'bare'])
        runs[name].push(await timed(contenders[name]));
    }
    const archive = 'backup --with-volumes --force --output /srv/archive.tar.gz';
    const packed = await timed(watched(`${host.slipwayPath} ${archive}`));
    await notePeak();
    const released = await timed(`${RELEASED} ${archive}`);
    const of = (name: string, field: string) => median(runs[name].map((run) => run[field]));
    const data = `${MEGABYTES} MB ${layout}`;
    const note = `${peakMb.toFixed(0)} MB of memory; the target is 200`;
    rows.push(
      {
        work: `Backup of ${data}, 1% changed`,
        slipway: of('slipway', 'took'),
        baseline: of('bare', 'took'),
        target: 1.3,
        note,
      },
      { work: 'The pod is held, by that backup', slipway: of('slipway', 'gap'), baseline: released.gap, target: 0.1 },
      { work: 'The pod is held, by an archive of the same', slipway: packed.gap, baseline: released.gap, target: 0.1 },
    );
  }
  return rows;
}
