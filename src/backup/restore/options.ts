import { dropInText } from '../../distros/k3s/config.ts';
import { identityOf, type K3sConfig, overruledFindings } from '../../distros/k3s/drop-in.ts';
import { effectiveOptions, isAdditive, itemsOf, type K3sOptions, withoutSlipway } from '../../distros/k3s/in-force.ts';
import { DROP_IN, DROP_IN_DIRECTORY } from '../../distros/k3s/layout.ts';
import { readSources } from '../../distros/k3s/option-sources.ts';
import type { Finding } from '../../engine/findings.ts';
import { type Contents, putFiles } from '../../host/files.ts';
import { volumeDirectory } from '../../host/paths.ts';
import type { Settings } from '../../settings/table.ts';
import type { K3sBackup } from '../format.ts';

/** k3s reads this before Slipway's own drop-in, which overrides it in the same way as it overrides the user's files. */
const RESTORED_DROP_IN = `${DROP_IN_DIRECTORY}/40-slipway-restored.yaml`;
/**
 * k3s reads this after Slipway's drop-in. The ranges may be dual-stack or set manually, and must be restored exactly.
 */
const RESTORED_RANGES = `${DROP_IN_DIRECTORY}/52-slipway-restored.yaml`;

const RANGES = ['cluster-cidr', 'service-cidr', 'cluster-dns'];
/** Options that apply only to the old host or to its join, or that Slipway derives from the settings in the backup. */
const NOT_CARRIED =
  /^(node-(name|ip|external-ip)|flannel-iface|(bind|advertise)-address|server|(agent-)?token-file|token|data-dir|resolv-conf|private-registry|snapshotter|selinux|prefer-bundled-bin|write-kubeconfig.*|default-local-storage-path|cluster-(init|reset.*)|config|with-node-id|datastore-.*)$/;
const TAINTS = 'node-taint';
const VOLUMES = 'default-local-storage-path';
const NONE_RESTORED = { [RESTORED_DROP_IN]: undefined, [RESTORED_RANGES]: undefined };

/**
 * Writes the backup's options on a new host. Slipway's own drop-in must already exist. `saved` are the backup's
 * settings.
 */
export async function placeRestoredOptions(k3s: K3sBackup, saved: Settings): Promise<void> {
  await putFiles(restoredFiles(k3s, saved));
}

function restoredFiles(k3s: K3sBackup, saved: Settings): Contents {
  const sources = readSources('server', NONE_RESTORED);
  const own = effectiveOptions(sources);
  const files = restoredOptions(
    k3s,
    saved,
    new Map([...own].map(([name, items]) => [name, items.map(({ value }) => value)])),
  );
  const { [RESTORED_DROP_IN]: early = {}, [RESTORED_RANGES]: late = {} } = files;
  // Slipway's drop-in replaces the list of taints if it had to override one of the host's, so the restored taints come
  // later.
  if (
    early[`${TAINTS}+`] &&
    sources.files.some(({ name, adds, source }) => name === TAINTS && !adds && source === DROP_IN)
  ) {
    late[`${TAINTS}+`] = early[`${TAINTS}+`];
    delete early[`${TAINTS}+`];
  }
  // The next backup uses this option to find the volumes.
  const volumes = k3s.options[VOLUMES]?.at(-1);
  if (volumes && volumes !== volumeDirectory('k3s') && !effectiveOptions(withoutSlipway(sources)).has(VOLUMES))
    late[VOLUMES] = volumes;
  return Object.fromEntries(
    Object.entries(files).map(([file, options]) => [file, Object.keys(options)[0] && dropInText(options)]),
  );
}

/** Returns a finding for each of this host's own values that the backup's options will override. */
export function restoredOptionFindings(k3s: K3sBackup, saved: Settings): Finding[] {
  const optionsWith = (files: Contents) => effectiveOptions(withoutSlipway(readSources('server', files)));
  const fix = (): string => "The restored cluster needs the backup's value. To change it afterwards, edit that file.";
  return overruledFindings(optionsWith(NONE_RESTORED), optionsWith(restoredFiles(k3s, saved)), fix);
}

/**
 * The options that a new host needs to be the same server, grouped by destination file. Values that come from the
 * settings or from the host's `own` options are omitted, because a second copy would be applied twice, or would remain
 * after the first is changed.
 */
export function restoredOptions(
  { options }: K3sBackup,
  saved: Settings,
  own: K3sOptions = new Map(),
): Record<string, K3sConfig> {
  const bySetting: Record<string, string[] | undefined> = {
    [TAINTS]: saved.nodeTaint,
    'node-label': saved.nodeLabel,
    disable: [saved.ingress === false ? 'traefik' : [], saved.metricsServer === false ? 'metrics-server' : []].flat(),
    'flannel-backend': saved.wireguard ? options['flannel-backend'] : [],
  };
  const [carried, ranges]: [K3sConfig, K3sConfig] = [{}, {}];
  for (const [name, values] of Object.entries(options)) {
    if (NOT_CARRIED.test(name) || values.length === 0) continue;
    if (RANGES.includes(name)) {
      ranges[name] = values.join();
    } else if (isAdditive(name) || values.length > 1) {
      const items = newItems(name, values, [...(bySetting[name] ?? []), ...(own.get(name) ?? [])]);
      if (items.length > 0) carried[`${name}+`] = items;
    } else {
      const [value = ''] = values;
      if (bySetting[name]?.includes(value) || own.get(name)?.at(-1) === value) continue;
      // k3s reads an unquoted `yes` as true, but it would be written with quotes here, which k3s does not accept.
      carried[name] = value.replace(/^(yes|on)$/i, 'true').replace(/^(no|off)$/i, 'false');
    }
  }
  return { [RESTORED_DROP_IN]: carried, [RESTORED_RANGES]: ranges };
}

/** The distinct items of a list that are not in `present`. k3s refuses two taints that differ only in their value. */
function newItems(name: string, values: string[], present?: string[]): string[] {
  const identity = (item: string): string => (name === TAINTS ? identityOf(name, item) : item);
  const seen = new Set(itemsOf(name, present).map(identity));
  return itemsOf(name, values).filter((item) => !seen.has(identity(item)) && seen.add(identity(item)));
}
