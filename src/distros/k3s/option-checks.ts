// Reports findings about k3s's configuration, before a change and in `status`.

import { existsSync } from 'node:fs';
import { stat } from 'node:fs/promises';
import { minorOf } from '../../download/versions.ts';
import { codeOf } from '../../engine/errors.ts';
import { type Finding, fail, warn } from '../../engine/findings.ts';
import { valueAt } from '../../engine/values.ts';
import { ignoredK3sVariables } from '../../host/environment.ts';
import { readText } from '../../host/files.ts';
import { isRoot } from '../../host/paths.ts';
import { waive } from '../../preflight/check.ts';
import { type Overrides, resolveSettings } from '../../settings/resolve.ts';
import type { CheckScope, LocalCluster } from '../distro.ts';
import { type NodeSpec, planConfig, registriesText, usersRegistries, usersRegistryValues } from './config.ts';
import { changeFindings, overruledFindings } from './drop-in.ts';
import { datastoreFindings } from './external-datastore.ts';
import {
  effectiveOptions,
  filesNamedIn,
  isDisabled,
  isOn,
  optionText,
  type SourcedOptions,
  withoutSlipway,
} from './in-force.ts';
import { DROP_IN, installedRole, JOIN_DROP_IN, REGISTRIES, serviceName } from './layout.ts';
import { workerMarkFindings } from './node-marks.ts';
import { isK3sOption, type OptionSources, optionOfVariable, readSources, usualConfigFile } from './option-sources.ts';
import { ownParts } from './own-parts.ts';
import { decidedOptions, dropMalformed } from './own-settings.ts';
import { isOurK3s } from './ownership.ts';
import { unappliedFiles } from './unapplied.ts';

/** Earlier releases have no checksum for their install script. */
const OLDEST_MINOR = 28;

export async function checkOptions(
  site: LocalCluster,
  node: NodeSpec,
  { online, monitoring }: CheckScope,
  signal: AbortSignal,
): Promise<Finding[]> {
  const { settings } = site;
  const installed = installedRole();
  const isOurs = !installed || (await isOurK3s(site));
  const sources = readSources(node.role);
  const change = isOurs ? planConfig(site, node).change : undefined;
  const options = change?.final ?? effectiveOptions(sources);
  const unapplied = await unappliedFiles(signal);
  const isJoining = !!node.files?.[JOIN_DROP_IN];
  const findings = [
    ...fileFindings(sources, isOurs),
    ...dropMalformed(decidedOptions(settings, node.role)).map(({ message, fix }) => fail('k3s.config', message, fix)),
    ...(change ? [...changeFindings(change), ...mistakenFindings(options), ...registryFindings(site)] : []),
    ...unappliedFindings(unapplied, isOurs ? undefined : restartCommand()),
    ...variableFindings(site),
    ...(node.role === 'server'
      ? [
          ...serverFindings(site, options, { isNew: !installed && !isJoining, monitoring }),
          ...(await datastoreFindings({ settings, options, isJoining, unapplied, online }, signal)),
        ]
      : await workerMarkFindings(site, signal)),
    ...hostFindings(site, options),
    ...(installed ? [] : await runtimeFindings(options)),
    ...missingFileFindings(site, options),
    ...(await kernelFindings(options)),
  ];
  return waive(findings, settings);
}

function fileFindings({ faults, configFile }: OptionSources, isOurs: boolean): Finding[] {
  const id = 'k3s.config';
  const findings = faults.map(({ code, message, fix }) =>
    code === 'file-invalid'
      ? fail(id, message, fix)
      : warn(id, `${message} Its options are not checked.`, 'Run the same command with sudo.'),
  );
  if (!isOurs || configFile === usualConfigFile()) return findings;
  const message = `k3s's service is configured to read ${configFile}, by K3S_CONFIG_FILE or --config, so it would never read ${DROP_IN}.`;
  return [
    ...findings,
    fail(id, message, `Remove that setting from the service, and link ${usualConfigFile()} to your file.`),
  ];
}

/** Reports options that k3s reads differently from what their author intended. */
function mistakenFindings(options: SourcedOptions): Finding[] {
  const unknown = [...options].filter(([name]) => !isK3sOption(name));
  const findings = [...Map.groupBy(unknown, ([, items]) => items.at(-1)?.source)].map(([source, entries]) =>
    warn(
      'k3s.config',
      `${source} has keys that Slipway does not recognise as k3s options: ${entries.map(([name]) => name).join(', ')}. A server skips an unknown key.`,
      'Compare them with `k3s server --help`.',
    ),
  );
  const mode = options.get('write-kubeconfig-mode')?.at(-1);
  const meant = `0${Number(mode?.value).toString(8)}`;
  if (!mode || !/^06[046][04]$/.test(meant) || mode.value.startsWith('0')) return findings;
  const message = `k3s reads write-kubeconfig-mode in ${mode.source} as ${mode.value}, since YAML parses ${meant} as a number.`;
  return [...findings, warn('k3s.option.write-kubeconfig-mode', message, `Write it in quotes: "${meant}".`)];
}

function registryFindings({ settings }: LocalCluster): Finding[] {
  if (!settings.registryMirror || !valueAt(usersRegistryValues(settings), 'mirrors', '*', 'endpoint')) return [];
  const message = `${usersRegistries(settings)} has its own endpoints for "*", so k3s does not use --registry-mirror.`;
  return [warn('k3s.registries', message, 'Add the mirror to that list, or remove the list.')];
}

/** k3s waits forever for an external container runtime whose socket does not exist. */
async function runtimeFindings(options: SourcedOptions): Promise<Finding[]> {
  const endpoint = optionText(options, 'container-runtime-endpoint');
  const name = endpoint ? 'container-runtime-endpoint' : 'docker';
  const socket = endpoint?.replace(/^unix:\/\//, '') ?? (isOn(options, 'docker') ? '/var/run/docker.sock' : '');
  if (!socket.startsWith('/') || (await stat(socket).then(() => undefined, codeOf)) !== 'ENOENT') return [];
  const message = `${options.get(name)?.at(-1)?.source} sets ${name}, but the socket ${socket} does not exist.`;
  return [
    fail(`k3s.option.${name}`, message, "Install and start that runtime, or remove the key to use k3s's containerd."),
  ];
}

function restartCommand(): string {
  return `\`sudo systemctl restart ${serviceName(installedRole() ?? 'server')}\``;
}

/** If `command` is not set, this run applies the files. */
function unappliedFindings(files: string[], command?: string): Finding[] {
  if (files.length === 0) return [];
  const message = `${files.join(' and ')} changed after k3s started, and k3s reads its files only at startup.`;
  return [
    command
      ? warn('k3s.unapplied', message, `Run ${command}.`)
      : warn('k3s.unapplied', `${message} An install or a join restarts k3s to apply the change; pods keep running.`),
  ];
}

const INSTEAD: Record<string, string> = {
  INSTALL_K3S_CHANNEL: '--kubernetes-version',
  INSTALL_K3S_ARTIFACT_URL: '--mirror',
  K3S_CONFIG_FILE: '--distro-config',
};

/** Shows only the variables' names, because any value may be a secret. */
function variableFindings({ settings }: LocalCluster): Finding[] {
  const names = [...ignoredK3sVariables(), ...(settings.joinToken && !settings.server ? ['K3S_TOKEN'] : [])];
  if (names.length === 0) return [];
  const hints = names.flatMap((name) => {
    const option = optionOfVariable(name);
    const instead = INSTEAD[name] ?? (option && `the key ${option}`);
    return instead ? ` For ${name}, use ${instead}.` : [];
  });
  const fix = `Put k3s's options in ${usualConfigFile()}, or in a file for --distro-config.${hints.join('')}`;
  return [
    warn(
      'k3s.variables',
      `Slipway does not pass these variables to k3s, so they are ignored: ${names.join(', ')}.`,
      fix,
    ),
  ];
}

function serverFindings(
  { settings }: LocalCluster,
  options: SourcedOptions,
  { isNew, monitoring }: { isNew: boolean; monitoring: boolean },
): Finding[] {
  const sourceOf = (name: string, value?: string): string | undefined =>
    options.get(name)?.findLast((each) => !value || each.value === value)?.source;
  // A server that joins others may leave the rest of the control plane to them.
  const needed = ['agent', 'apiserver', ...(settings.server ? [] : ['etcd', 'scheduler', 'controller-manager'])];
  const findings = needed
    .filter((part) => isOn(options, `disable-${part}`) && (part === 'agent' || part === 'apiserver' || isNew))
    .map((part) =>
      fail(
        `k3s.option.disable-${part}`,
        `${sourceOf(`disable-${part}`)} sets disable-${part}, but Slipway works only with a server that runs its own ${part === 'agent' ? 'kubelet' : part}.`,
        'Remove that key, and use --node-taint to keep pods off a server. Or install k3s yourself, and run Slipway on another machine with --cluster-type existing.',
      ),
    );
  for (const { what, cause } of isNew ? ownParts(options) : []) {
    const message = `${cause}, so you must install ${what}. Without it, the install stops once the API is up.`;
    findings.push(warn('k3s.parts', message, 'Install it then, and run the same command to continue.'));
  }
  if (isNew && monitoring && settings.monitoringPersistence && isDisabled(options, 'local-storage')) {
    const message = `Monitoring needs volumes, and ${sourceOf('disable', 'local-storage')} disables local-storage, so the cluster starts with no storage class.`;
    const fix = 'Install a volume provisioner, or pass --no-monitoring-persistence or --no-monitoring.';
    findings.push(warn('cluster.storage', message, fix));
  }
  if (!settings.clusterInit && isOn(options, 'cluster-init') && !options.has('datastore-endpoint')) {
    const message = `${sourceOf('cluster-init')} sets cluster-init, so k3s stores the cluster in etcd, and not in SQLite.`;
    findings.push(warn('k3s.option.cluster-init', message, 'For SQLite, remove that key before k3s first starts.'));
  }
  const decided = decidedOptions(settings);
  for (const [component, isWanted] of Object.entries({
    traefik: settings.ingress,
    'metrics-server': settings.metricsServer,
  })) {
    if (!isWanted || !isDisabled(decided, component)) continue;
    const message = `k3s's own ${component} stays disabled, as you configured. Because the component is requested, Slipway installs its chart, unless the cluster has an equivalent.`;
    findings.push(warn('k3s.option.disable', message));
  }
  return findings;
}

function hostFindings({ settings, facts }: LocalCluster, options: SourcedOptions): Finding[] {
  const findings: Finding[] = [];
  const device = options.get('flannel-iface')?.at(-1);
  const isUsed = optionText(options, 'flannel-backend') !== 'none' && device?.source !== DROP_IN;
  if (device && isUsed && !facts.network.addresses.some((each) => each.interface === device.value)) {
    const message = `${device.source} sets flannel-iface ${device.value}, but this host has no address on an interface with that name.`;
    findings.push(fail('k3s.option.flannel-iface', message, 'Bring that interface up, or correct the name.'));
  }
  if (isOn(options, 'rootless')) {
    const message = `${options.get('rootless')?.at(-1)?.source} sets rootless, but Slipway runs k3s as root.`;
    findings.push(fail('k3s.option.rootless', message, 'Remove that key, or use --cluster-type k3d.'));
  }
  const runtime = isOn(options, 'docker')
    ? 'docker'
    : options.has('container-runtime-endpoint') && 'container-runtime-endpoint';
  if (runtime && (settings.registryMirror || settings.caFile || settings.bundle)) {
    const message = `With ${runtime}, your container runtime manages the images, and it gets neither Slipway's registry mirror and CA nor a bundle's images.`;
    findings.push(warn(`k3s.option.${runtime}`, message, 'Configure them in that runtime yourself.'));
  }
  if (!installedRole() && minorOf(settings.kubernetesVersion ?? '') < OLDEST_MINOR) {
    const message = `k3s ${settings.kubernetesVersion} publishes no checksum for its install script, so Slipway cannot verify it.`;
    findings.push(fail('k3s.version', message, `Pass --kubernetes-version v1.${OLDEST_MINOR} or later.`));
  }
  return findings;
}

/** This is only a warning, because k3s itself creates some of the files that users refer to. */
function missingFileFindings({ settings }: LocalCluster, options: SourcedOptions): Finding[] {
  const named = filesNamedIn([...options].map(([name, items]) => [name, items.map(({ value }) => value)]));
  const isK3ss = (path: string): boolean =>
    ['server/tls', 'server/cred', 'agent'].some((name) => path.startsWith(`${settings.dataDir}/${name}/`));
  return named
    .filter(({ argument, path }) => isRoot() && argument !== 'log-file' && !isK3ss(path) && !existsSync(path))
    .map(({ option, argument, path }) =>
      warn(
        `k3s.option.${option}`,
        `${option} sets ${argument} to ${path}, but there is no such file, so k3s may not start.`,
        'Create that file first.',
      ),
    );
}

/** The kubelet sets these sysctls itself. With protect-kernel-defaults, it exits instead if a value differs. */
const KUBELETS_SYSCTLS = {
  'vm.overcommit_memory': '1',
  'vm.panic_on_oom': '0',
  'kernel.panic': '10',
  'kernel.panic_on_oops': '1',
};

async function kernelFindings(options: SourcedOptions): Promise<Finding[]> {
  if (!isOn(options, 'protect-kernel-defaults')) return [];
  const wrong: string[] = [];
  for (const [name, value] of Object.entries(KUBELETS_SYSCTLS))
    if (((await readText(`/proc/sys/${name.replace('.', '/')}`))?.trim() ?? value) !== value)
      wrong.push(`${name}=${value}`);
  const message = `With protect-kernel-defaults, the kubelet exits unless the host has ${wrong.join(', ')}.`;
  const fix = 'Add these settings to /etc/sysctl.d/90-kubelet.conf, and run `sudo sysctl --system`.';
  return wrong.length > 0 ? [fail('k3s.option.protect-kernel-defaults', message, fix)] : [];
}

/** Reports whether k3s runs with its current configuration files. `remembered` are the settings of the last run. */
export async function configStatus(site: LocalCluster, remembered: Overrides, signal: AbortSignal): Promise<Finding[]> {
  const sources = readSources();
  const options = effectiveOptions(sources);
  const again = installedRole() === 'worker' ? '`slipway join-worker`' : '`slipway install`';
  const findings = [
    ...sources.faults.map(({ message, fix }) => warn('k3s.config', message, fix)),
    ...unappliedFindings(await unappliedFiles(signal), (await isOurK3s(site)) ? again : restartCommand()),
    ...overruledFindings(effectiveOptions(withoutSlipway(sources)), options),
  ];
  if (optionText(options, 'private-registry') !== REGISTRIES) return findings;
  try {
    const wanted = registriesText(resolveSettings({}, remembered));
    if (!wanted || wanted === (await readText(REGISTRIES))) return findings;
  } catch (error) {
    return [...findings, warn('k3s.config', (error as Error).message, `Correct it, and run ${again}.`)];
  }
  const message = `${usersRegistries(remembered)} has changed, and k3s reads ${REGISTRIES}, which is a merged copy of it.`;
  return [...findings, warn('k3s.unapplied', message, `Run ${again}; a restart of k3s alone does not apply it.`)];
}
