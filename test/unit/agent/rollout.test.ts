import { setTimeout as delay } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { PREVIOUS, REPLACED, specToRestore } from '../../../src/agent/live.ts';
import { rollout } from '../../../src/agent/rollout.ts';
import { SlipwayError } from '../../../src/engine/errors.ts';
import { stepsOf } from '../../../src/engine/plan.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { runPlan } from '../../../src/engine/runner.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const failure = (code: string) => new SlipwayError(code, `It is ${code}.`, { fix: 'Fix it.', evidence: 'a log line' });

/** Rolls out `wanted` over `running`. An agent's name says how it fares. */
async function rollOut(wanted: string, running?: string, { settings = {}, driver = {} } = {}) {
  const host = { running, saved: undefined };
  const plan = rollout(
    {
      title: 'Deploy',
      isDeployed: async () => host.running === wanted,
      prepare: async () => (wanted === 'unfetchable' ? Promise.reject(failure(wanted)) : wanted),
      async snapshot() {
        host.saved = host.running;
      },
      hasSnapshot: async () => !!host.saved,
      async deploy(agent) {
        host.running = undefined;
        if (agent === 'undeployable') throw failure(agent);
        host.running = agent;
      },
      async health({ signal, progress }) {
        progress('The agent is starting');
        if (host.running === 'silent') await delay(60_000, undefined, { signal });
        if (host.running.startsWith('refused')) throw failure('refused');
      },
      async restore() {
        Object.assign(host, { running: host.saved, saved: undefined });
      },
      async commit() {
        host.saved = undefined;
      },
      isCommitted: async () => false,
      ...driver,
    },
    resolveSettings(settings),
  );
  const { failures } = await runPlan(stepsOf(plan), {
    receipt: Receipt.unsaved(),
    signal: new AbortController().signal,
    emit() {},
  });
  return { ...host, error: failures[0]?.error };
}

describe('a rollout', () => {
  test('drops the snapshot only once the new agent has registered', async () => {
    expect(await rollOut('new', 'old')).toEqual({ running: 'new' });
    expect(await rollOut('new', 'old', { settings: { verify: false } })).toEqual({ running: 'new', saved: 'old' });
  });

  test.each(['refused', 'undeployable'])('rolls back from an agent that is %s, and reports that', async (code) => {
    const { running, error } = await rollOut(code, 'old');
    expect(running).toBe('old');
    expect(error).toMatchObject({ code, evidence: 'a log line', fix: 'Fix it.' });
    expect(error.message).toMatch(/^It is \w+\. .*restored, and the agent has registered again\.$/);
  });

  test('stops waiting for a silent agent while there is time to roll back', async () => {
    const { running, error } = await rollOut('silent', 'old', { settings: { timeout: 50 } });
    expect(running).toBe('old');
    expect(error).toMatchObject({ code: 'timed-out', evidence: 'The agent is starting' });
  });

  test('reports no rollback where nothing was changed, or nothing ran before', async () => {
    expect(await rollOut('unfetchable', 'old')).toMatchObject({
      running: 'old',
      error: { message: 'It is unfetchable.' },
    });
    expect(await rollOut('refused')).toMatchObject({ running: 'refused', error: { message: 'It is refused.' } });
  });

  test('says so when the old agent does not register either', async () => {
    expect((await rollOut('refused', 'refused too')).error.message).toContain('restored, but');
  });

  test('keeps the first failure and the snapshot when the rollback fails', async () => {
    const driver = { restore: () => Promise.reject(failure('forbidden')) };
    expect(await rollOut('refused', 'old', { driver })).toMatchObject({
      saved: 'old',
      error: { code: 'refused', message: expect.stringContaining('could not be restored: It is forbidden.') },
    });
  });
});

describe('snapshots', () => {
  test.each([
    [PREVIOUS, 'pipeops-agent-previous', 'settings', { token: 't', release: 'v0.0.238', ranAs: 'sha256:1' }],
    [REPLACED, 'pipeops-agent-replaced', 'objects', { deployment: {}, sources: [], displaced: [] }],
  ])('are read under the names and keys that releases have stored them with (%#)', async (store, name, key, value) => {
    const secrets = { [name]: { data: { [key]: btoa(JSON.stringify(value)) } } };
    expect(await store.read({ get: async (_, wanted) => secrets[wanted] }, 'agents')).toEqual(value);
  });

  test('pin the old build only where latest may have moved', () => {
    const restored = (agentImage: string, failedAs?: string) =>
      specToRestore({ agentImage, ranAs: 'sha256:1', release: 'v1.0.0' }, failedAs);
    expect(restored('host:5000/agent', 'sha256:2').build).toEqual({ digest: 'sha256:1', pinned: true });
    expect(restored('agent:latest').build).toEqual({ digest: 'sha256:1', pinned: true });
    expect(restored('agent:latest', 'sha256:1')).toEqual({ agentImage: 'agent:latest' });
    expect(restored('agent:main', 'sha256:2')).toEqual({ agentImage: 'agent:main' });
  });
});
