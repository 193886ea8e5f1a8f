import { boolean, duration, matching, oneOf, path, text } from '../parsers.ts';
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

/** None of these is remembered as a setting: each app has a record of its own. */
export const APP_SETTINGS = {
  app: {
    help: 'Also install this app, by name or recipe file',
    parser: text,
    value: 'name|file',
    repeats: true,
    variables: ['SLIPWAY_APP'],
  },
  set: { help: "Set an app's input; an empty value forgets it", parser: String, value: 'name=value', repeats: true },
  values: { help: "A YAML file of an app's inputs", parser: path, value: 'file', repeats: true },
  withPrerequisites: { help: 'Install what an app needs and the cluster lacks', parser: boolean, default: false },
  adopt: { help: "Take over an app's objects that were applied by hand", parser: boolean, default: false },
  purge: { help: "Also delete the app's CRDs, data and inputs", parser: boolean, default: false },
  format: {
    help: 'What to print: manifests, flux or argocd',
    parser: oneOf(['manifests', 'flux', 'argocd'], { 'argo-cd': 'argocd', argo: 'argocd', yaml: 'manifests' }),
    value: 'format',
    default: 'manifests',
  },
} as const satisfies Record<string, Setting>;

/** None of these is remembered. */
export const MAINTENANCE_SETTINGS = {
  agentVersion: {
    help: "The tag of the agent's image: latest, main or main-SHA7",
    parser: matching(/^\w[\w.-]{0,127}$/, "an image's tag, such as latest"),
    flag: 'version',
    short: 'v',
    value: 'tag',
    variables: ['VERSION'],
    otherwise: 'The tag in force',
  },
  agentDigest: { help: "The build of the agent's tag to roll out, which upgrade finds", parser: text, flag: false },
  k3sOnly: { help: 'Upgrade k3s on this host, and nothing that runs on it', parser: boolean, default: false },
  backup: { help: 'Take a backup first', parser: boolean, default: true },
  output: {
    help: 'The file to write',
    parser: path,
    short: 'o',
    value: 'file',
    otherwise: 'A dated name in this folder',
  },
  withVolumes: {
    help: "Include this host's volumes; pods stop while they are copied",
    parser: boolean,
    default: false,
  },
} as const satisfies Record<string, Setting>;

/** None of these is ever remembered. */
export const REMOVAL_SETTINGS = {
  force: { help: 'Do it without asking', parser: boolean, short: 'f', variables: ['FORCE'], default: false },
  keepData: {
    help: "Keep volumes, claims and the agent's identity",
    parser: boolean,
    short: 'd',
    variables: ['KEEP_DATA'],
    default: false,
  },
  uninstallK3s: {
    help: 'Also remove the cluster, of any distribution',
    parser: boolean,
    flag: 'uninstall-k3s',
    short: 'k',
    variables: ['UNINSTALL_K3S'],
    default: false,
  },
  uninstallCluster: { help: 'Another name for --uninstall-k3s', parser: boolean, default: false },
} as const satisfies Record<string, Setting>;
