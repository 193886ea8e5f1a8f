// Random sequences of commands, kills and reboots over volumes of every layout. The rule is in data-model/model.ts.
import fc from 'fast-check';
import pLimit from 'p-limit';
import { test } from 'vitest';
import { fullRun, type Lab, startLab, useLab } from '../lab/index.ts';
import { draw, type Operation, type Setup } from './data-model/operations.ts';
import { Sequence } from './data-model/sequence.ts';
import { World } from './data-model/world.ts';

const { SLIPWAY_TEST_SEED, SLIPWAY_TEST_SEQUENCES, SLIPWAY_TEST_SHRINK = '12' } = process.env;
// The fixed seeds are short ones with a killed keep and a killed restore, and then kind and a worker.
const SEEDS =
  SLIPWAY_TEST_SEED || SLIPWAY_TEST_SEQUENCES
    ? Array.from({ length: Number(SLIPWAY_TEST_SEQUENCES ?? 1) }, (_, index) => Number(SLIPWAY_TEST_SEED ?? 1) + index)
    : [231, 406, ...(fullRun ? [30, 35] : [])];

const lab = useLab();
const inTurn = pLimit(3);

async function attempt(lab: Lab, setup: Setup, operations: Operation[]) {
  const world = new World(lab, setup);
  const sequence = new Sequence(world, setup);
  const error = await world
    .boot()
    .then(() => sequence.run(operations))
    .catch((error: Error) => error);
  await world.destroy();
  return { sequence, error, report: `${sequence.trace.map((line) => `  ${line}\n`).join('')}${error?.message}` };
}

/** Leaves out operations while the rest still fail. Each try takes new hosts, so the tries are few. */
async function shrink(setup: Setup, operations: Operation[]) {
  let tries = Number(SLIPWAY_TEST_SHRINK);
  let shortest = '';
  // A lab has only so many addresses.
  const lab = await startLab();
  const passes = async (some: Operation[]) => {
    if (some.length === operations.length) return false;
    if (!some.some(({ kind }) => kind === 'claim') || some[0].kind !== 'install' || tries-- <= 0) return true;
    const { error, report } = await attempt(lab, setup, some);
    if (error) shortest = `\n\nIt shrinks to:\n${report}`;
    return !error;
  };
  await fc.check(fc.asyncProperty(fc.subarray(operations), passes), { examples: [[operations]], numRuns: 1 });
  await lab.close();
  return shortest;
}

// A test's time includes its wait for a turn, and the shrinking.
test.concurrent.for(SEEDS)('no byte is lost or misplaced in sequence %i', { timeout: 4 * 3_600_000 }, (seed) =>
  inTurn(async () => {
    const started = Date.now();
    const { setup, operations } = draw(seed);
    const { sequence, error, report } = await attempt(lab, setup, operations);
    const { commands, kills } = sequence.count;
    const where = `${setup.type}${setup.hasWorker ? ' with a worker' : ''}`;
    const seconds = Math.round((Date.now() - started) / 1000);
    console.log(
      `seed ${seed}, ${where}: ${commands} commands, ${kills} killed, ${seconds} s${error ? ', FAILED' : ''}`,
    );
    if (process.env.SLIPWAY_TEST_TRACE) console.log(sequence.trace.join('\n'));
    if (!error) return;
    const shrunk = Number(SLIPWAY_TEST_SHRINK) > 0 ? await shrink(setup, sequence.ran) : '';
    throw new Error(`SLIPWAY_TEST_SEED=${seed} fails:\n${report}${shrunk}`, { cause: error });
  }),
);
