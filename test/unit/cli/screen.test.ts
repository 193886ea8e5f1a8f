// What a person sees of a run, on a terminal of 80 columns and in a plain log.

import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, onTestFinished, test, vi } from 'vitest';
import { execute } from '../../../src/cli/execute.ts';
import { describeText } from '../../../src/cli/output.ts';
import { Session } from '../../../src/cli/session.ts';
import { toSlipwayError } from '../../../src/engine/errors.ts';
import { certain, independent, rawOutput } from '../../../src/engine/plan.ts';

const directory = mkdtempSync(join(tmpdir(), 'slipway-test-'));
afterAll(() => rmSync(directory, { recursive: true }));

const step = (title: string, state: unknown = 'needed', more = {}) => ({
  id: title,
  title,
  inspect: async () => state,
  async apply() {},
  ...more,
});
const wait = (title: string, state = 'needed') => step(title, state, { bookkeeping: true });

function useTerminal() {
  vi.stubEnv('TERM', 'xterm');
  vi.stubEnv('NO_COLOR', '1');
  for (const stream of [process.stdout, process.stderr]) {
    const { isTTY, columns } = stream;
    Object.assign(stream, { isTTY: true, columns: 80 });
    onTestFinished(() => void Object.assign(stream, { isTTY, columns }));
  }
  onTestFinished(() => void vi.unstubAllEnvs());
}

/** Runs an action, and returns both streams in the order in which they were written. */
async function screenOf(action: object, overrides = {}, prompts?: object) {
  let screen = '';
  for (const stream of [process.stdout, process.stderr]) {
    const spy = vi.spyOn(stream, 'write').mockImplementation((text) => {
      screen += text;
      return true;
    });
    onTestFinished(() => spy.mockRestore());
  }
  const session = new Session(new AbortController().signal, false);
  const argv = ['install', ...(overrides.dryRun ? ['--dry-run'] : []), '--vpa'];
  const settings = { logFile: join(directory, 'log'), ...overrides };
  const caller = session.begin({ command: 'install', argv, keys: [] }, settings, false);
  const failure = await execute(session, { ...caller, prompts }, { target: 'here', ...action }).catch(toSlipwayError);
  await session.end(failure);
  return screen.replace(/\d+\.\d s/g, 'N s');
}

describe('a run', () => {
  const plan = [
    step('Remove Prometheus', 'done'),
    step('Record the start', 'needed', { kind: 'record', bookkeeping: true }),
    step('Download k3s', 'needed', { kind: 'download' }),
    step('Install k3s'),
    wait('Wait for the API'),
    wait('Wait for DNS', 'done'),
    step('Install Traefik', { skip: 'another is there' }),
  ];

  test('shows changes and checks as such, folds the rest, and ends with a count, the time and the next commands', async () => {
    const screen = await screenOf({ plan, nextCommands: [['slipway status', 'Check its health']] });
    expect(screen.replace(/^started .*\n/gm, '')).toBe(`Target: here
fetched Download k3s
changed Install k3s
passed  Wait for the API
skipped Install Traefik (another is there)

Finished in N s: 1 change, 1 download, 1 check.
2 steps had nothing to do; --verbose lists them.
Next:
  slipway status  # Check its health
`);
  });

  test('lists every step with --verbose and in --json', async () => {
    expect(await screenOf({ plan }, { verbose: true })).toMatch(/^unchanged Remove Prometheus$/m);
    const document = JSON.parse(/^\{.*/ms.exec(await screenOf({ plan }, { json: true }))[0]);
    expect(document.steps.map(({ id }) => id)).toEqual(plan.map(({ id }) => id));
  });

  test('that fails says how far it got, and offers no other command than the fix', async () => {
    const broken = step('Start k3s', 'needed', { apply: () => Promise.reject(new Error('no')) });
    const screen = await screenOf({ plan: [step('Install k3s'), broken, step('Deploy')], nextCommands: [['x', 'y']] });
    expect(screen).toContain(
      'FAILED  Start k3s\n\nStopped after N s: 1 change, 1 failure. 1 step did not run.\nError:',
    );
    expect(screen).not.toContain('# y');
  });

  test("hides another tool's output, which is still the evidence of a timeout", async () => {
    vi.stubEnv('SLIPWAY_PROGRESS', 'json');
    onTestFinished(() => void vi.unstubAllEnvs());
    const apply = (context) => {
      rawOutput(context)('E1226 apiserver did not exit');
      return new Promise((_, reject) => context.signal.addEventListener('abort', reject));
    };
    const screen = await screenOf({ plan: step('Start k3s', 'needed', { apply }) }, { timeout: 20 });
    expect(screen.match(/.*E1226.*/g)).toEqual([' Seen: E1226 apiserver did not exit']);
  });
});

describe('a plan', () => {
  const restart = step('Start k3s', 'done', { describe: async () => ({ title: 'Restart k3s', restarts: 'api' }) });
  const plan = [
    step('Record the start', 'needed', { kind: 'record', bookkeeping: true }),
    step('Install k3s', 'done'),
    step('Configure k3s'),
    certain(restart),
    wait('Wait for the API'),
    independent(step('Install Loki', 'done')),
    step('Store the webhook'),
    step('Install Grafana', 'done'),
  ];
  const listed = `Plan
  - Configure k3s
  - Restart k3s
    The Kubernetes API is down while k3s restarts. Pods keep running.
  - Store the webhook
Only if needed after those changes
  - Install Grafana
`;

  test('lists only changes, says what restarts, and separates what it could not inspect', async () => {
    expect(await screenOf({ plan }, { dryRun: true })).toBe(`Target: here

${listed}
This was a dry run: nothing was changed.
Finished in N s: 3 changes planned, and 1 more if needed.
2 steps had nothing to do; --verbose lists them.
Next:
  slipway install --vpa  # Apply this plan
`);
  });

  test('is the same before a question', async () => {
    expect(await screenOf({ plan, consent: {} }, {}, { yesOrNo: async () => false })).toContain(listed);
  });

  test('has the restart and the uncertainty in --json', async () => {
    const { steps } = JSON.parse(/^\{.*/ms.exec(await screenOf({ plan }, { dryRun: true, json: true }))[0]);
    expect(steps.filter(({ restarts }) => restarts)).toMatchObject([{ title: 'Restart k3s', restarts: 'api' }]);
    expect(steps.at(-1)).toMatchObject({ outcome: 'planned', conditional: true });
  });

  test('for a new host has no uncertain step, except one that depends on the data', async () => {
    const plan = [step('Install'), step('Repair', 'done', { isContingent: true }), step('Deploy', 'done')];
    expect(await screenOf({ plan, isAllNeeded: true }, { dryRun: true })).toMatch(
      /Plan\n {2}- Install\n {2}- Deploy\nOnly if needed.*\n {2}- Repair\n/,
    );
  });

  test('of checks alone lists the checks', async () => {
    expect(await screenOf({ plan: wait('Test DNS') }, { dryRun: true })).toContain('Plan\n  - Test DNS\n');
  });
});

describe('on a terminal of 80 columns', () => {
  const lines = (text: unknown) => {
    useTerminal();
    return describeText('stdout', text).split('\n');
  };

  test('a command within prose is not split', () => {
    expect(lines(`${'word '.repeat(12)}run \`slipway uninstall --uninstall-cluster\` now.`)[1]).toBe(
      '`slipway uninstall --uninstall-cluster` now.',
    );
  });

  test('a long command continues with backslashes, and never inside quotes or after a flag', () => {
    const command = `kubectl --kubeconfig /home/somebody/.kube/config get secret grafana -o 'a b c d e f' --context slipway-k3s`;
    const folded = lines(`Run:\n  ${command}`).slice(1);
    expect(folded).toEqual([
      '  kubectl --kubeconfig /home/somebody/.kube/config get secret grafana \\',
      "    -o 'a b c d e f' --context slipway-k3s",
    ]);
  });

  test('an item of a list is folded under itself', () => {
    expect(lines(`  - ${'word '.repeat(16)}end`)[1]).toBe('    word end');
  });

  test.for([
    ['a long path in the last column', [['kubernetes-version', 'flag', `/${'p'.repeat(70)}`]]],
    ['a wide middle column', [['ca-file', `/${'p'.repeat(60)}`, 'some words that follow it']]],
    ['many wide columns', [Array(7).fill('w'.repeat(18))]],
  ])('a table with %s fits, with every word whole', ([, table]) => {
    const folded = lines({ table });
    expect(folded.filter((line) => line.length > 80)).toEqual([]);
    expect(folded.join(' ').split(/ +/)).toEqual(table.flat().join(' ').split(' '));
  });

  test('a spinner line fits, and is erased from its first column', async () => {
    useTerminal();
    const drawn = () => vi.mocked(process.stderr.write).mock.calls.some(([text]) => text.includes('Unmounting'));
    const apply = async ({ progress }) => {
      progress(`Unmounting ${'/long '.repeat(30)}`);
      await vi.waitUntil(drawn);
    };
    const screen = await screenOf({ plan: step('Stop k3s', 'needed', { apply }) });
    expect(
      /^. +\d+ s +Stop k3s {2}Unmounting.*\/long…$/m.exec(screen.replaceAll('\x1b', '\n').replace(/^\[J/gm, ''))[0]
        .length,
    ).toBeLessThan(80);
    expect(screen).toContain('…\n\r\x1b[1A\x1b[Jchanged Stop k3s');
  });
});
