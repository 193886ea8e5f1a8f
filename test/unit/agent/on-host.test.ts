import { rmSync } from 'node:fs';
import { afterAll, beforeEach, expect, test, vi } from 'vitest';
import { check } from '../../../src/actions/host-agent.ts';
import { HOST_RUNTIMES, hostAgentPlan, readHostAgent } from '../../../src/agent/runtimes/host.ts';
import { SlipwayError } from '../../../src/engine/errors.ts';
import { runPlan } from '../../../src/engine/runner.ts';
import { ROOT_STATE } from '../../../src/host/paths.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

vi.mock('../../../src/host/paths.ts', async (original) => {
  const [{ mkdtempSync }, { tmpdir }] = [await import('node:fs'), await import('node:os')];
  return { ...(await original()), ROOT_STATE: mkdtempSync(`${tmpdir()}/on-host-`), isRoot: () => true };
});
vi.mock('../../../src/agent/runtimes/docker.ts', () => ({ DOCKER: { name: 'docker', description: 'a container' } }));
vi.mock('../../../src/agent/runtimes/binary.ts', () => ({ BINARY: { find() {}, storedToken() {} } }));

const { signal } = new AbortController();
const health = Bun.serve({
  hostname: '127.0.0.1',
  port: 0,
  fetch: () => Response.json({ connected: true, registered: true, connection_state: 'connected' }),
});
let latest: string;
let container: { build: string; revision: string; isCutOff?: boolean } | undefined;

beforeEach(() => {
  rmSync(`${ROOT_STATE}/agent.json`, { force: true });
  [latest, container] = ['good', undefined];
  const works = () => container.build === 'good' && !container.isCutOff;
  // A Docker that cannot pull BusyBox, so that every install starts the agent anew. Only the build `good` registers.
  Object.assign(HOST_RUNTIMES.docker, {
    find: async () =>
      container && { revision: container.revision, running: true, supervised: false, crashed: !works() },
    fetch: async () => latest,
    setAside: async () => container.build,
    async start(_spec, build: string, revision: string) {
      container = { build, revision };
    },
    async remove() {
      container = undefined;
    },
    storedToken: async () => container && 'the-token',
    port: async () => (works() ? health.port : undefined),
    log: async () => '',
  });
});
afterAll(() => {
  health.stop(true);
  rmSync(ROOT_STATE, { recursive: true });
});

async function install({ refresh = false } = {}) {
  const agent = await readHostAgent(signal);
  const settings = resolveSettings({ agentVia: 'docker', token: 'the-token' }, agent.previous);
  const plan = hostAgentPlan({ runtime: HOST_RUNTIMES.docker, agent, settings, refresh });
  return (await runPlan(plan, { receipt: agent.receipt, signal, emit() {} })).failures[0]?.error.message;
}

test('a registered agent is restored when the same settings start a build that fails', async () => {
  expect(await install()).toBeUndefined();
  latest = 'bad';
  expect(await install({ refresh: true })).toContain('registered again');
  expect(await install()).toContain('registered again');
  expect(container.build).toBe('good');
});

test('with the same settings, there is no rollback to an agent that is already failing', async () => {
  await install();
  [latest, container.isCutOff] = ['bad', true];
  expect(await install()).not.toContain('restored');
});

test('--skip-check waives a failed check, as its error advises', async () => {
  HOST_RUNTIMES.docker.find = () => Promise.reject(new SlipwayError('down', 'Docker is down.', { fix: 'Start it.' }));
  const checkWith = (skipCheck: string[]) => check({ signal, overrides: { agentVia: 'docker', skipCheck } });
  expect((await checkWith([])).error.fix).toContain('--skip-check');
  expect(await checkWith(['agent.form'])).toMatchObject({
    error: undefined,
    findings: [{ id: 'agent.form', level: 'skip' }],
  });
});
