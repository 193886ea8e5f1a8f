import { mkdir, symlink, writeFile } from 'node:fs/promises';
import { delimiter, join } from 'node:path';
import { ensureTool, type ToolName } from '../../../download/tools.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { type Activity, doneIf, rawOutput } from '../../../engine/plan.ts';
import { commandLine, lastLines, run } from '../../../host/exec.ts';
import { inScratchDirectory } from '../../../host/files.ts';
import { withKubeconfig } from '../../../kube/child-kubeconfig.ts';
import { type AppStep, type CheckContext, nameOfStep, type StepName } from '../app.ts';

interface CommandSpec {
  /** It is run without a shell, and it is logged, so pass secrets in `env` or `input`. */
  argv: string[];
  env?: Record<string, string | undefined>;
  cwd?: string;
  input?: string;
  /** Tools to add to the command's PATH. They are downloaded if the host does not have them. */
  tools?: ToolName[];
}

interface ExecSpec extends StepName, CommandSpec {
  /** Text that the command's standard output must contain. */
  expect?: string;
}

/** Runs a command on this machine against the app's cluster. An uninstall does not undo its effects. */
export function exec(spec: ExecSpec): AppStep {
  const { id, argv, env, input } = spec;
  const parameters = [argv, env, input];
  const variables = Object.entries(env ?? {}).map(([name, value]) => `${name}=${commandLine([value ?? ''])}`);
  return {
    ...nameOfStep(spec),
    command: [...variables, commandLine(argv), ...(input ? ['<<<', commandLine([input])] : [])].join(' '),
    inspect: async ({ record }) => doneIf(record.isMarked(id, parameters)),
    async apply(context) {
      const output = await runCommand(spec, context);
      if (spec.expect && !output.includes(spec.expect)) {
        throw new SlipwayError('command-failed', `\`${commandLine(argv)}\` did not print "${spec.expect}".`, {
          evidence: lastLines(output),
          fix: 'Fix the error above, then run the same Slipway command.',
        });
      }
      await context.record.mark(id, parameters);
    },
  };
}

/** Runs a command in which kubectl and Helm use the app's cluster, regardless of the user's current context. */
export function runCommand(
  { argv, env, cwd, input, tools = [] }: CommandSpec,
  context: CheckContext & Activity,
): Promise<string> {
  const { cluster, settings, signal } = context;
  return inScratchDirectory(async (directory) => {
    const [bin, choice] = [join(directory, 'bin'), join(directory, 'context.yaml')];
    await mkdir(bin);
    for (const tool of tools) await symlink(await ensureTool(tool, settings, context), join(bin, tool));
    // With several kubeconfigs, the first one that sets a current context takes precedence.
    const chosen = { apiVersion: 'v1', kind: 'Config', 'current-context': context.kube.connection.context };
    await writeFile(choice, JSON.stringify(chosen));
    const PATH = [bin, process.env.PATH].join(delimiter);
    const onLine = rawOutput(context);
    return withKubeconfig({ files: cluster.access.files, context: chosen['current-context'] }, (given) => {
      const KUBECONFIG = [choice, given.KUBECONFIG].join(delimiter);
      return run(argv, { env: { PATH, ...given, KUBECONFIG, ...env }, cwd, input, signal, onLine });
    });
  });
}
