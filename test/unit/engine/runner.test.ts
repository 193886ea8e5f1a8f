import { describe, expect, test } from 'vitest';
import { SlipwayError } from '../../../src/engine/errors.ts';
import { background, following, order, parallel } from '../../../src/engine/plan.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { runPlan } from '../../../src/engine/runner.ts';

/** Steps over a set of names, each of which makes its own name. */
function world(...already: string[]) {
  const made = new Set(already);
  const step = (id: string, more = {}) => ({
    id,
    title: id,
    inspect: async () => (made.has(id) ? 'done' : 'needed'),
    apply: async () => void made.add(id),
    ...more,
  });
  return { made, step };
}

async function run(plan, options = {}) {
  const result = await runPlan(plan, {
    receipt: Receipt.unsaved(),
    signal: new AbortController().signal,
    emit() {},
    ...options,
  });
  return { ...result, outcomes: Object.fromEntries(result.steps.map(({ id, outcome }) => [id, outcome])) };
}

const untilStopped = ({ signal }) =>
  new Promise((_, reject) => signal.addEventListener('abort', () => reject(signal.reason)));
const failing = { apply: () => Promise.reject(new SlipwayError('broken', 'It broke.', { fix: 'Mend it.' })) };

describe('the runner', () => {
  test('a failure that stops the others is the only one, and does not wait for them', async () => {
    const { step } = world();
    const { outcomes, failures } = await run(
      parallel(step('slow', { apply: untilStopped }), [
        step('first'),
        step('fatal', { ...failing, stopsOthers: true }),
      ]),
    );
    expect(outcomes).toEqual({ slow: 'skipped', first: 'changed', fatal: 'failed' });
    expect(failures.map(({ id }) => id)).toEqual(['fatal']);
  });

  test('applies only the steps that are needed, in the order of the list', async () => {
    const { made, step } = world('b.one');
    const { outcomes } = await run([step('a'), parallel(step('b.two'), step('b.one')), false, step('c')]);
    expect([...made]).toEqual(['b.one', 'a', 'b.two', 'c']);
    expect(outcomes).toEqual({ a: 'changed', 'b.one': 'unchanged', 'b.two': 'changed', c: 'changed' });
  });

  test('an optional step fails nothing, and is stopped when another fails', async () => {
    const { step } = world();
    const alone = await run([step('pull', { ...failing, optional: true }), step('deploy')]);
    expect(alone).toMatchObject({ outcomes: { pull: 'skipped', deploy: 'changed' }, failures: [] });

    const started = Promise.withResolvers();
    const waiting = { optional: true, apply: (context) => Promise.all([untilStopped(context), started.resolve()]) };
    const beside = await run([
      background(step('pull', waiting)),
      step('start', { apply: () => started.promise.then(failing.apply) }),
    ]);
    expect(beside.outcomes).toEqual({ pull: 'skipped', start: 'failed' });
    expect(beside.failures.map(({ error }) => error.code)).toEqual(['broken']);
  });

  test('a speculative step does not delay the end of the run, and a dry run plans it', async () => {
    const { step } = world();
    const started = Promise.withResolvers();
    const endless = (context) => Promise.all([untilStopped(context), started.resolve()]);
    const pull = step('pull', { optional: true, speculative: true, apply: endless });
    const deploy = step('deploy', { apply: () => started.promise });
    expect((await run([deploy, pull], { dryRun: true })).outcomes).toEqual({ deploy: 'planned', pull: 'planned' });
    const real = await run([background(pull), deploy]);
    expect(real).toMatchObject({ outcomes: { pull: 'skipped', deploy: 'changed' }, failures: [] });
  });

  test('runs independent steps in parallel', async () => {
    const { step } = world();
    const [left, right] = [Promise.withResolvers(), Promise.withResolvers()];
    const meet = (mine, theirs) => ({ apply: () => Promise.all([mine.resolve(), theirs.promise]) });
    expect((await run(parallel(step('left', meet(left, right)), step('right', meet(right, left))))).failures).toEqual(
      [],
    );
  });

  test('a dry run changes nothing, takes no guard, and does not inspect what does not exist yet', async () => {
    const { made, step } = world('done');
    const refuse = () => Promise.reject(new Error('must not be called'));
    const { outcomes } = await run([step('done'), step('a'), step('b', { inspect: refuse })], {
      dryRun: true,
      beforeChange: refuse,
    });
    expect(outcomes).toEqual({ done: 'unchanged', a: 'planned', b: 'planned' });
    expect([...made]).toEqual(['done']);
  });

  test('a failure stops the steps that need it; with keepGoing, the others continue', async () => {
    const { step } = world();
    const slow = { apply: () => new Promise((resolve) => setImmediate(resolve)) };
    const plan = parallel([step('bad', failing), step('after')], [step('slow', slow), step('other')]);
    expect((await run(plan)).outcomes).toEqual({ bad: 'failed', after: 'skipped', slow: 'changed', other: 'skipped' });
    expect((await run(plan, { keepGoing: true })).outcomes).toMatchObject({ after: 'skipped', other: 'changed' });
  });

  test('a step stays unfinished in the receipt until a run sees it done', async () => {
    const receipt = Receipt.unsaved();
    await run([world().step('a', failing)], { receipt });
    expect(receipt.isUnfinished('a')).toBe(true);
    await run([world('a').step('a')], { receipt });
    expect(receipt.isUnfinished('a')).toBe(false);
  });

  test('a deadline names what the step was waiting for', async () => {
    const apply = (context) => {
      context.progress('the moon');
      return untilStopped(context);
    };
    const { failures } = await run([world().step('a', { apply })], { timeoutMs: 1 });
    expect(failures).toMatchObject([{ error: { code: 'timed-out', evidence: 'the moon' } }]);
  });

  test('an interruption has exit code 130', async () => {
    const stop = new AbortController();
    const apply = (context) => Promise.all([untilStopped(context), stop.abort()]);
    const { failures } = await run([world().step('a', { apply })], { signal: stop.signal });
    expect(failures).toMatchObject([{ error: { code: 'interrupted', exitCode: 130 } }]);
  });

  test('a full disk is distinguished from a bug', async () => {
    const throwing = (error) => ({ apply: () => Promise.reject(error) });
    const { step } = world();
    const plan = parallel(
      step('a', throwing(Object.assign(new Error('write'), { code: 'ENOSPC' }))),
      step('b', throwing(new TypeError('x'))),
    );
    expect((await run(plan, { keepGoing: true })).failures.map(({ error }) => error.code)).toEqual([
      'disk-full',
      'internal-error',
    ]);
  });

  test('a wait for an unknown step, or a repeated id, is refused before anything runs', async () => {
    const { made, step } = world();
    await expect(run([step('ok'), following(step('elsewhere'))])).rejects.toThrow('does not come earlier');
    await expect(run([step('a'), step('a')])).rejects.toThrow('repeats');
    expect(made.size).toBe(0);
  });
});

test('a plan reads from top to bottom, unless it says otherwise', () => {
  const [a, b, c, d, e, f] = [...'abcdef'].map((id) => ({ id }));
  const ordered = order([a, background(b), parallel(c, [undefined, d]), parallel(), e, following(b), f]);
  const edges = [...ordered].map(([{ id }, needs]) => `${id}<${needs.map((each) => each.id).join('')}`);
  expect(edges).toEqual(['a<', 'b<a', 'c<a', 'd<a', 'e<cd', 'f<eb']);
});
