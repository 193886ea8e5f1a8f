import { mkdir, symlink, writeFile } from 'node:fs/promises';
import { delimiter, join } from 'node:path';
import { ensureTool, type ToolName } from '../../../download/tools.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { type Activity, doneIf } from '../../../engine/plan.ts';
import { commandLine, lastLines, run } from '../../../host/exec.ts';
import { inScratchDirectory } from '../../../host/files.ts';
import { withKubeconfig } from '../../../kube/child-kubeconfig.ts';
import { type AppStep, type CheckContext, nameOfStep, type StepName } from '../app.ts';

interface CommandSpec {
  /** No shell reads it, and it is logged: secrets go in `env` or `input`. */
  argv: string[];
  env?: Record<string, string | undefined>;
  cwd?: string;
  input?: string;
  /** Put on its PATH, and downloaded if the host has none. */
  tools?: ToolName[];
}

interface ExecSpec extends StepName, CommandSpec {
  /** Text that its standard output must hold. */
  expect?: string;
}

/** Runs a program on this machine, pointed at the app's cluster. An uninstall does not take back what it does. */
export function exec(spec: ExecSpec): AppStep {
  const { id, argv, env, input } = spec;
  const particulars = [argv, env, input];
  const variables = Object.entries(env ?? {}).map(([name, value]) => `${name}=${commandLine([value ?? ''])}`);
  return {
    ...nameOfStep(spec),
    command: [...variables, commandLine(argv), ...(input ? ['<<<', commandLine([input])] : [])].join(' '),
    inspect: async ({ record }) => doneIf(record.isMarked(id, particulars)),
    async apply(context) {
      const output = await runCommand(spec, context);
      if (spec.expect && !output.includes(spec.expect)) {
        throw new SlipwayError('command-failed', `\`${commandLine(argv)}\` did not print "${spec.expect}".`, {
          evidence: lastLines(output),
          fix: 'Mend what it reports, then run the same Slipway command.',
        });
      }
      await context.record.mark(id, particulars);
    },
  };
}

/** Runs a program whose kubectl and Helm mean the app's cluster, whatever the user's current context is. */
export function runCommand(
  { argv, env, cwd, input, tools = [] }: CommandSpec,
  context: CheckContext & Activity,
): Promise<string> {
  const { cluster, settings, signal } = context;
  return inScratchDirectory(async (directory) => {
    const [bin, choice] = [join(directory, 'bin'), join(directory, 'context.yaml')];
    await mkdir(bin);
    for (const tool of tools) await symlink(await ensureTool(tool, settings, context), join(bin, tool));
    // Of several kubeconfigs, the first to name a current context wins.
    const chosen = { apiVersion: 'v1', kind: 'Config', 'current-context': context.kube.connection.context };
    await writeFile(choice, JSON.stringify(chosen));
    const PATH = [bin, process.env.PATH].join(delimiter);
    const onLine = (line: string): void => void (line.trim() && context.progress(line));
    return withKubeconfig({ files: cluster.access.files, context: chosen['current-context'] }, (given) => {
      const KUBECONFIG = [choice, given.KUBECONFIG].join(delimiter);
      return run(argv, { env: { PATH, ...given, KUBECONFIG, ...env }, cwd, input, signal, onLine });
    });
  });
}
