import { boolean, duration, path, text } from '../kinds.ts';
import type { Setting } from '../setting.ts';

/** How one run behaves. None of these is remembered. */
export const RUN_SETTINGS = {
  dryRun: { help: 'Show the plan and change nothing', kind: boolean, default: false },
  json: { help: 'Print one JSON document on standard output', kind: boolean, default: false },
  yes: { help: 'Go ahead without asking', kind: boolean, short: 'y', default: false },
  timeout: { help: 'The deadline of each step', kind: duration, value: 'time', otherwise: 'Set by each step' },
  verbose: { help: 'Show the log as it is written', kind: boolean, default: false },
  config: {
    help: 'A YAML file of settings, keyed by flag name',
    kind: path,
    value: 'file',
    variables: ['SLIPWAY_CONFIG'],
  },
  logFile: {
    help: 'Where to write the log',
    kind: path,
    value: 'file',
    variables: ['PIPEOPS_LOG_FILE'],
    otherwise: 'In the state folder',
  },
  kubeconfig: {
    help: 'The kubeconfig of an existing cluster',
    kind: path,
    value: 'file',
    otherwise: '`KUBECONFIG`, else `~/.kube/config`',
  },
  context: {
    help: 'The kubeconfig context of an existing cluster',
    kind: text,
    value: 'name',
    otherwise: 'The current one',
  },
  unset: { help: 'Forget a remembered setting', kind: text, value: 'setting', repeats: 'commas' },
  skipCheck: { help: 'Waive one check', kind: text, value: 'id', repeats: 'commas' },
  online: { help: "Also test downloads and the agent's way out", kind: boolean, default: false },
  fix: { help: 'Apply the fixes that the checks offer', kind: boolean, default: false },
} as const satisfies Record<string, Setting>;
