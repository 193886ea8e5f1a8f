import { boolean, duration, path, text } from '../parsers.ts';
import type { Setting } from '../setting.ts';

/** How one run behaves. None of these is remembered. */
export const RUN_SETTINGS = {
  dryRun: { help: 'Show the plan and change nothing', parser: boolean, default: false },
  json: { help: 'Print one JSON document on standard output', parser: boolean, default: false },
  yes: { help: 'Go ahead without asking', parser: boolean, short: 'y', default: false },
  timeout: { help: 'The deadline of each step', parser: duration, value: 'time', otherwise: 'Set by each step' },
  verbose: { help: 'Show the log as it is written', parser: boolean, default: false },
  config: {
    help: 'A YAML file of settings, keyed by flag name',
    parser: path,
    value: 'file',
    variables: ['SLIPWAY_CONFIG'],
  },
  logFile: {
    help: 'Where to write the log',
    parser: path,
    value: 'file',
    variables: ['PIPEOPS_LOG_FILE'],
    otherwise: 'In the state folder',
  },
  kubeconfig: {
    help: 'The kubeconfig of an existing cluster',
    parser: path,
    value: 'file',
    otherwise: '`KUBECONFIG`, else `~/.kube/config`',
  },
  context: {
    help: 'The kubeconfig context of an existing cluster',
    parser: text,
    value: 'name',
    otherwise: 'The current one',
  },
  unset: { help: 'Forget a remembered setting', parser: text, value: 'setting', repeats: 'commas' },
  skipCheck: { help: 'Waive one check', parser: text, value: 'id', repeats: 'commas' },
  online: { help: "Also test downloads and the agent's way out", parser: boolean, default: false },
  fix: { help: 'Apply the fixes that the checks offer', parser: boolean, default: false },
} as const satisfies Record<string, Setting>;
