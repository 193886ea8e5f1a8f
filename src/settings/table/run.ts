import { boolean, duration, matching, oneOf, outputPath, text } from '../parsers.ts';
import { filePath, offByDefault, onByDefault, type Setting } from '../setting.ts';

/** How one run behaves. None of these is remembered. */
export const RUN_SETTINGS = {
  dryRun: offByDefault('Show the plan and change nothing'),
  exitCode: offByDefault('With --dry-run, exit with code 4 if there is something to change'),
  json: offByDefault('Print one JSON document on standard output'),
  yes: { ...offByDefault('Do not ask for confirmation'), short: 'y' },
  timeout: { help: 'The timeout for each step', parser: duration, value: 'time', otherwise: 'Set by each step' },
  verbose: offByDefault('Show the log as it is written'),
  quiet: { ...offByDefault('Hide progress and passed checks'), short: 'q' },
  config: { ...filePath('A YAML file of settings, keyed by flag name'), variables: ['SLIPWAY_CONFIG'] },
  logFile: {
    ...filePath('Where to write the log'),
    variables: ['PIPEOPS_LOG_FILE'],
    otherwise: 'In the state directory',
  },
  kubeconfig: {
    ...filePath('The kubeconfig of an existing cluster'),
    otherwise: '`KUBECONFIG`, else `~/.kube/config`',
  },
  context: {
    help: 'The kubeconfig context of an existing cluster',
    parser: text,
    value: 'name',
    otherwise: 'The current context',
  },
  unset: { help: 'Reset a remembered setting to its default', parser: text, value: 'setting', repeats: 'commas' },
  resetSettings: offByDefault('Reset each remembered setting that the config file, flags and variables do not set'),
  skipCheck: { help: 'Skip one preflight check', parser: text, value: 'id', repeats: 'commas' },
  online: offByDefault("Also test downloads and the agent's outbound connectivity"),
  fix: offByDefault('Apply the fixes that the checks offer'),
} as const satisfies Record<string, Setting>;

/** None of these is remembered as a setting, because each app has its own record. */
export const APP_SETTINGS = {
  app: {
    help: 'Also install this app, by name or recipe file',
    parser: text,
    value: 'name|file',
    repeats: true,
    variables: ['SLIPWAY_APP'],
  },
  set: { help: "Set an app's input; an empty value unsets it", parser: String, value: 'name=value', repeats: true },
  values: { ...filePath("A YAML file of an app's inputs"), repeats: true },
  withPrerequisites: offByDefault("Install the app's missing prerequisites"),
  adopt: offByDefault("Take ownership of an app's objects that were applied manually"),
  purge: offByDefault("Also delete the app's CRDs, data and inputs"),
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
    otherwise: 'The current tag',
  },
  agentDigest: {
    help: "The digest of the agent's image to roll out, which upgrade resolves",
    parser: text,
    flag: false,
  },
  k3sOnly: offByDefault('Upgrade only k3s on this host, and not the agent or the add-ons'),
  backup: onByDefault('Take a backup first'),
  output: {
    ...filePath('The file to write. Use - to write a backup to standard output'),
    parser: outputPath,
    short: 'o',
    otherwise: 'A file name with the date, in the current directory',
  },
  withVolumes: {
    help: "Include this host's volumes",
    parser: boolean,
    otherwise: 'On for a repository, off for an archive',
  },
} as const satisfies Record<string, Setting>;

/** None of these is ever remembered. */
export const REMOVAL_SETTINGS = {
  force: { ...offByDefault('Do not ask for confirmation'), short: 'f', variables: ['FORCE'] },
  keepData: { ...offByDefault("Keep volumes, PVCs and the agent's identity"), short: 'd', variables: ['KEEP_DATA'] },
  uninstallK3s: {
    ...offByDefault('Also remove the cluster, of any distribution'),
    flag: 'uninstall-k3s',
    short: 'k',
    variables: ['UNINSTALL_K3S'],
  },
  uninstallCluster: offByDefault('An alias of --uninstall-k3s'),
} as const satisfies Record<string, Setting>;
