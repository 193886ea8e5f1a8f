// Converts the user's k3s options into Slipway's settings, so that every check, step and message uses them.

import { randomBytes } from 'node:crypto';
import { isIP } from 'node:net';
import { hostname, networkInterfaces } from 'node:os';
import { isAbsolute, join } from 'node:path';
import ipaddr from 'ipaddr.js';
import { type SlipwayError, usageError } from '../../engine/errors.ts';
import { withoutUnset } from '../../engine/values.ts';
import { familiesOf, IP_FAMILIES } from '../../host/facts/families.ts';
import { exists, readText } from '../../host/files.ts';
import type { Capabilities } from '../../kube/cluster.ts';
import type { Overrides } from '../../settings/resolve.ts';
import { NODE_SETTINGS } from '../../settings/table/cluster.ts';
import { FIXED_OPTIONS, FIXED_SETTINGS } from './drop-in.ts';
import {
  distroConfigLines,
  effectiveOptions,
  installedVersion,
  isDisabled,
  isOn,
  isSlipways,
  optionText,
  QUOTE_COLONS,
  type SourcedOptions,
  usersOptions,
} from './in-force.ts';
import { DROP_IN, installedRole, NODE_ID_FILE, type Role } from './layout.ts';
import { usualRanges } from './network-options.ts';
import { A_MAP, type OptionLine, readSources } from './option-sources.ts';
import { unappliedFiles } from './unapplied.ts';

/** A missing or invalid file is ignored here, because the code that uses the file reports it. */
function linesIfReadable(distroConfig: string | undefined): OptionLine[] {
  try {
    return distroConfigLines(distroConfig);
  } catch {
    return [];
  }
}

/** Returns the options that the user has set, in k3s's own files and in --distro-config. */
export function decidedOptions({ distroConfig }: Overrides, role?: Role): SourcedOptions {
  return usersOptions(readSources(role), linesIfReadable(distroConfig));
}

/** Returns the address and ranges in a --distro-config file, for a host whose other files cannot be read from here. */
export function networkInFile(distroConfig: string | undefined): Overrides {
  const options = effectiveOptions({ variables: [], files: linesIfReadable(distroConfig), flags: [] });
  dropMalformed(options);
  const [nodeIp, podCidr, serviceCidr] = ['node-ip', 'cluster-cidr', 'service-cidr'].map((name) =>
    optionText(options, name),
  );
  return withoutUnset({ nodeIp, podCidr, serviceCidr });
}

const isRange = (text: string): boolean => isIP(text.replace(/\/\d+$/, '')) > 0 && ipaddr.isValidCIDR(text);
const FORMS: Record<string, [string, (text: string) => boolean]> = {
  'node-name': ['a name of letters, digits, hyphens and dots', (text) => /^[a-z\d]([a-z\d.-]*[a-z\d])?$/i.test(text)],
  'node-ip': ['an IP address', (text) => isIP(text) > 0],
  'cluster-cidr': ['a range such as 10.42.0.0/16', isRange],
  'service-cidr': ['a range such as 10.43.0.0/16', isRange],
  server: ['an https URL', (text) => text.startsWith('https://') && URL.canParse(text)],
};

/** Drops the values that k3s would reject and that Slipway cannot use, and returns an error for each. */
export function dropMalformed(options: SourcedOptions): SlipwayError[] {
  const maps = ['kubelet-arg', 'kube-apiserver-arg', 'node-label', 'node-taint'].flatMap((name) => {
    const bad = options.get(name)?.find(({ value }) => value === A_MAP);
    const message = `The k3s configuration ${bad?.source}: ${name} contains a map, with which k3s does not start.`;
    return bad ? usageError('file-invalid', message, QUOTE_COLONS) : [];
  });
  const others = Object.entries(FORMS).flatMap(([name, [form, isValid]]) => {
    const bad = options.get(name)?.find(({ value }) => !isValid(value));
    if (!bad) return [];
    options.delete(name);
    const message = `The k3s configuration ${bad.source}: ${name} is ${JSON.stringify(bad.value)}, which is not ${form}.`;
    return usageError('file-invalid', message, 'Correct it there: k3s does not start with it.');
  });
  return [...maps, ...others];
}

interface InForce {
  /** These settings take precedence over the receipt, and replace it if it is lost. */
  settings: Overrides;
  /** Returns the Node's final name for the name that is passed to k3s. */
  nameOfNode(given: string): string;
  faults: SlipwayError[];
}

/** `role` is k3s's current or future role. */
export async function settingsInForce(
  role: Role | undefined,
  { given, remembered }: Record<'given' | 'remembered', Overrides>,
  signal: AbortSignal,
): Promise<InForce> {
  const installed = installedRole();
  const sources = readSources(installed ?? role);
  const isForeign = !!installed && !(await exists(DROP_IN));
  const distroConfig = linesIfReadable(isForeign ? undefined : given.distroConfig);
  const decided = usersOptions(sources, distroConfig);
  const options = effectiveOptions(sources);
  const faults = [...sources.faults, ...dropMalformed(decided)];
  dropMalformed(options);
  // Before k3s is installed, nothing depends on the drop-in. Afterwards only --distro-config changes its values.
  for (const [name, items] of decided) {
    const isFixed = Object.values<string>(FIXED_OPTIONS).includes(name);
    if (!installed || (!isFixed && distroConfig.some((line) => line.name === name))) options.set(name, items);
  }

  const text = (name: string): string | undefined => optionText(options, name);
  const nameOfNode = await nodeNamer(options, given.nodeName ?? remembered.nodeName);
  const name = text('node-name')?.toLowerCase() ?? (isOn(options, 'with-node-id') ? hostname().toLowerCase() : '');
  const [backend, dataDir] = [text('flannel-backend'), text('data-dir')];
  const fromOptions: Overrides = withoutUnset({
    // The service runs in the root directory.
    dataDir: dataDir && !isAbsolute(dataDir) ? join('/', dataDir) : dataDir,
    nodeName: name ? nameOfNode(name) : undefined,
    nodeIp:
      text('node-ip') ??
      addressesOn(optionText(decided, 'flannel-iface'), text('cluster-cidr') ?? given.podCidr, given.ipFamily),
    server: text('server'),
    ...(installed !== 'worker' && {
      podCidr: text('cluster-cidr'),
      serviceCidr: text('service-cidr'),
      wireguard: installed || backend ? backend === 'wireguard-native' : undefined,
      clusterInit: (isOn(decided, 'cluster-init') && !decided.has('datastore-endpoint')) || undefined,
    }),
  });
  // Servers that share a datastore must use the same ranges, so Slipway must not choose other ranges for one of them.
  const hasUsualRanges = installed ? installed === 'server' : decided.has('datastore-endpoint');
  const usual = usualRanges(fromOptions.nodeIp);
  const settings = {
    ...(installed && { kubernetesVersion: await installedVersion(signal), dataDir: NODE_SETTINGS.dataDir.default }),
    ...(hasUsualRanges && { podCidr: usual.pods, serviceCidr: usual.services }),
    ...fromOptions,
    ...(installed && !isForeign && (await heldValues(options, fromOptions, remembered, signal))),
  };
  return { settings: withoutUnset(settings), nameOfNode, faults };
}

/** A cluster keeps the values that it was created with, even if the user's file later drops or changes one of them. */
async function heldValues(
  options: SourcedOptions,
  fromOptions: Overrides,
  remembered: Overrides,
  signal: AbortSignal,
): Promise<Overrides> {
  const held: Overrides = {};
  for (const key of FIXED_SETTINGS) {
    const [value, source] = [remembered[key], options.get(FIXED_OPTIONS[key])?.at(-1)?.source];
    if (!value || value === fromOptions[key] || (source && isSlipways(source))) continue;
    if (source && !(await unappliedFiles(signal)).includes(source)) continue;
    // The user may have moved the data themselves.
    if (key !== 'dataDir' || (await exists(join(value, 'agent')))) held[key] = value;
  }
  return held;
}

/** With `with-node-id`, k3s adds an ID that it reads from a file, so Slipway can know the name before the start. */
async function nodeNamer(options: SourcedOptions, known = ''): Promise<InForce['nameOfNode']> {
  if (!isOn(options, 'with-node-id')) return (given) => given;
  const id =
    (await readText(NODE_ID_FILE).catch(() => undefined))?.trim() ||
    (/-([0-9a-f]{8})$/.exec(known)?.[1] ?? randomBytes(4).toString('hex'));
  return (given) => (given.endsWith(`-${id}`) ? given : `${given}-${id}`);
}

/** If flannel-iface is set and node-ip is not, k3s uses that interface's address for the node. */
function addressesOn(
  name: string | undefined,
  ranges: string | undefined,
  asked: Overrides['ipFamily'],
): string | undefined {
  const usable = (name ? (networkInterfaces()[name] ?? []) : []).filter(({ scopeid }) => !scopeid);
  const families = ranges ? familiesOf(ranges) : IP_FAMILIES[asked ?? 'ipv4'];
  const addresses = families.flatMap((family) => usable.find((each) => each.family === family)?.address ?? []);
  return addresses.join() || usable[0]?.address;
}

/**
 * Returns k3s's bundled components, except those that the user has disabled. Slipway's own `disable` is ignored here,
 * because it is derived from the settings.
 */
export function configuredCapabilities(settings: Overrides): Partial<Capabilities> {
  const decided = decidedOptions(settings);
  const has = { ingress: !isDisabled(decided, 'traefik'), metricsServer: !isDisabled(decided, 'metrics-server') };
  return {
    ...has,
    lacksStorage: isDisabled(decided, 'local-storage'),
    loadBalancer: !isDisabled(decided, 'servicelb'),
    declined: Object.entries(has).flatMap(([setting, isThere]) => (isThere ? [] : setting)),
  };
}
