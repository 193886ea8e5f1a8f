import { EXIT, messageOf, toSlipwayError } from '../engine/errors.ts';
import { warn } from '../engine/findings.ts';
import { echoLog, log } from '../engine/log.ts';
import { interruption } from '../engine/runner.ts';
import { VERSION } from '../engine/version.ts';
import { readOverrides } from '../settings/resolve.ts';
import { settingsOf } from './command.ts';
import { Elevated, takeHandoff } from './elevate.ts';
import { execute } from './execute.ts';
import { describeText, flushOutput, write } from './output.ts';
import { parseArguments } from './parse.ts';
import { Session } from './session.ts';
import { unknownVariables } from './unknown-variables.ts';

const UNKNOWN_VARIABLE = 'variable.unknown';
const STOP_SIGNALS = ['SIGINT', 'SIGTERM', 'SIGHUP'] as const;

/** Runs one command line and returns the exit code. */
export async function main(commandLine: string[]): Promise<number> {
  // Only install.sh sets this. It is removed, so that neither root nor a child process repeats the advice.
  const wasNotOnPath = process.env.SLIPWAY_NOT_ON_PATH;
  delete process.env.SLIPWAY_NOT_ON_PATH;
  const exitCode = await runCommand(commandLine);
  const advice = wasNotOnPath && (await (await import('../host/own-command.ts')).pathAdvice());
  if (advice) write('stderr', `${describeText('stderr', advice)}\n`);
  await flushOutput();
  return exitCode;
}

async function runCommand(commandLine: string[]): Promise<number> {
  const stop = new AbortController();
  for (const signal of STOP_SIGNALS) process.on(signal, () => stop.abort());
  // Files that Slipway and its children create must be readable as intended, whatever the caller's umask.
  const umask = process.umask(0o022);

  const session = new Session(stop.signal, commandLine.includes('--json'));
  let exitCode = 0;
  try {
    const { argv, overrides: handedOver, sources = {} } = takeHandoff(commandLine);
    const invocation = parseArguments(argv);
    if (typeof invocation === 'string') {
      write('stdout', invocation);
    } else {
      const { command, operands, flags } = invocation;
      const keys = settingsOf(command);
      const overrides = handedOver ?? (await readOverrides(keys, flags, process.env, sources));
      const caller = session.begin({ command: command.name, argv, keys, sources }, overrides, !!handedOver);
      if (overrides.verbose) echoLog((line) => session.note(line));
      log(`slipway ${VERSION} ${command.name}`);
      // A shell runs `completion` each time that it starts.
      if (command.name !== 'completion') {
        for (const text of await unknownVariables(process.env, [...operands, ...(overrides.app ?? [])])) {
          // The parent process printed these warnings before it called sudo.
          if (handedOver) session.findings.push(warn(UNKNOWN_VARIABLE, text));
          else caller.warn(UNKNOWN_VARIABLE, text);
        }
      }
      const run = await command.load();
      await execute(session, caller, await run(caller, operands));
      // kubectl and Helm own standard output, and must create their files with the user's umask.
      if (command.passesArguments) process.umask(umask);
      else await session.end();
      if (session.afterwards) exitCode = await flushOutput().then(session.afterwards);
      if (overrides.exitCode && overrides.dryRun && session.changed) exitCode = EXIT.wouldChange;
    }
  } catch (error) {
    if (error instanceof Elevated) return error.exitCode;
    log(`failed: ${error instanceof Error ? error.stack : messageOf(error)}`);
    const failure = stop.signal.aborted ? interruption() : toSlipwayError(error);
    await session.end(failure);
    exitCode = failure.exitCode;
  }
  return exitCode;
}
