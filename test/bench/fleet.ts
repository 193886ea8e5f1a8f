import { allowSsh, writeFleet } from '../e2e/support/fleet.ts';
import { startLab } from '../lab/lab.ts';
import { addresses, fleetOf, plainFacts, planAndCheck, surveyOf } from '../unit/fleet/simulated.ts';
import { type LinkSpeed, requireLinkTools, slowLink } from './link.ts';
import { type Row, seconds } from './measure.ts';
import { padK3s } from './padding.ts';

const WORKERS = 8;
/** Each way, on each worker's link. */
const LINK = { delayMs: 20, megabits: 20 };
const FAST_LINK = { delayMs: 20, megabits: 100 };

/** The median time to read a fleet file, plan it and check every host, from simulated reports. */
async function planning(): Promise<Row> {
  const facts = await plainFacts();
  const medianMs = (hosts: number) => {
    const file = JSON.stringify({
      settings: { 'pod-cidr': '10.64.0.0/14' },
      servers: addresses(3),
      workers: addresses(hosts - 3, 3),
    });
    const times = Array.from({ length: 9 }, () => {
      const started = performance.now();
      const fleet = fleetOf(file);
      const { failed } = planAndCheck(fleet, surveyOf(fleet, facts));
      if (failed.length > 0) throw new Error(failed[0].message);
      return performance.now() - started;
    });
    return Math.round(times.sort((a, b) => a - b)[4]);
  };
  medianMs(100);
  const [hundredMs, thousandMs] = [medianMs(100), medianMs(1000)];
  return {
    work: 'Plan 1,000 simulated hosts, against 100',
    slipway: thousandMs / 1000,
    baseline: hundredMs / 1000,
    target: 10,
  };
}

async function joinSeconds(count: number, concurrency: number, link: LinkSpeed, { isPadded = false } = {}) {
  const lab = await startLab();
  try {
    if (isPadded) await padK3s(lab);
    const [control, server] = [await lab.host('control'), await lab.host('server')];
    const workers = [];
    for (let n = 1; n <= count; n++) workers.push(await lab.host(`worker${n}`));
    await allowSsh(control, [server, ...workers]);
    for (const { address } of workers) await slowLink(lab, address, link);
    const apply = async (joining) => {
      await writeFleet(control, {
        settings: { agent: false },
        servers: [server.address],
        workers: joining.map(({ address }) => address),
      });
      const command = `${control.slipwayPath} fleet apply --yes --concurrency=${concurrency}`;
      return seconds(control, command, { env: lab.settings });
    };
    await apply([]);
    return await apply(workers);
  } finally {
    await lab.close();
  }
}

/**
 * Measures a whole `fleet apply` that adds fresh workers to a running server, including the copy of Slipway to each.
 */
export async function fleet(): Promise<Row[]> {
  requireLinkTools();
  return [
    await planning(),
    {
      work: `Join ${WORKERS} workers at once, against one by one`,
      slipway: await joinSeconds(WORKERS, WORKERS, LINK),
      baseline: await joinSeconds(WORKERS, 1, LINK),
      target: 0.5,
      note: `${LINK.megabits} Mbit/s and ${LINK.delayMs} ms each way`,
    },
  ];
}

/** Each worker has a link of its own, so the ratio shows what they share: the controller, the server and the CPUs. */
export async function workers(): Promise<Row[]> {
  requireLinkTools();
  return [
    {
      work: `Join ${WORKERS} workers at once, against one worker`,
      slipway: await joinSeconds(WORKERS, WORKERS, FAST_LINK, { isPadded: true }),
      baseline: await joinSeconds(1, WORKERS, FAST_LINK, { isPadded: true }),
      target: 1.3,
      note: `${FAST_LINK.megabits} Mbit/s and ${FAST_LINK.delayMs} ms each way`,
    },
  ];
}
