import { expect, onTestFinished, test, vi } from 'vitest';
import { Session } from '../../../src/cli/session.ts';
import type { SlipwayError } from '../../../src/engine/errors.ts';
import { echoLog } from '../../../src/engine/log.ts';
import { secret } from '../../../src/engine/redact.ts';
import { run } from '../../../src/host/exec.ts';

/** Gives what a run printed on each stream. */
async function printedBy(
  work: (session: Session, caller: ReturnType<Session['begin']>) => Promise<SlipwayError | undefined>,
) {
  const printed = { stdout: '', stderr: '' };
  for (const name of ['stdout', 'stderr'] as const) {
    const spy = vi.spyOn(process[name], 'write').mockImplementation((text, done) => {
      printed[name] += text;
      (done as () => void)?.();
      return true;
    });
    onTestFinished(() => spy.mockRestore());
  }
  const session = new Session(new AbortController().signal, true);
  const caller = session.begin({ command: 'install', argv: [], keys: [] }, { json: true, dryRun: true }, false);
  await session.end(await work(session, caller));
  return printed;
}

test("a command's and a step's warnings are findings, each once", async () => {
  const { stdout, stderr } = await printedBy(async (session, caller) => {
    const step = { id: 'look', title: 'Look', inspect: async ({ warn }) => warn('b.step', 'Second.') ?? 'done' };
    for (const _stage of [1, 2]) {
      caller.warn('a.command', 'First.');
      await session.runPlan(step as never, {});
    }
  });
  expect(JSON.parse(stdout).findings).toEqual([
    { id: 'a.command', level: 'warn', message: 'First.' },
    { id: 'b.step', level: 'warn', message: 'Second.' },
  ]);
  expect(stderr.match(/Warning:.*/g)).toEqual(['Warning: First. [a.command]', 'Warning: Second. [b.step]']);
});

test("another tool's colours and control bytes reach no error, warning or log, and hide no secret", async () => {
  secret('split-by-a-colour');
  const noise = String.raw`\033[31mFATA\033[0m[0001] \001\000\000\007split-by-\033[1ma-colour\r\n\033]0;title\007\033[2Kfailed\b`;
  const logged: string[] = [];
  echoLog((line) => logged.push(line));
  const { stdout, stderr } = await printedBy(async (_session, caller) => {
    const options = { env: { NOISE: noise }, onLine: (line: string) => caller.warn('tool.said', line) };
    return run(['sh', '-c', 'printf "$NOISE" >&2; exit 1'], options).catch((error) => error);
  });
  expect(JSON.parse(stdout).error.evidence).toBe('FATA[0001] [redacted]\nfailed');
  expect(stdout).not.toContain('\\u00');
  for (const text of [stderr, logged.join('\n')]) {
    expect(text).toContain('FATA[0001] [redacted]');
    expect(text).not.toMatch(/[^\P{Cc}\n]/u);
  }
});
