import { dropInText, type K3sConfig } from '../../distros/k3s/config.ts';
import { type K3sOptions, optionsInForce } from '../../distros/k3s/in-force.ts';
import { DROP_IN_FOLDER } from '../../distros/k3s/layout.ts';
import { removeFile, writeAtomically } from '../../host/files.ts';
import type { Settings } from '../../settings/table.ts';
import type { K3sBackup } from '../format.ts';

/** Read before Slipway's own drop-in, which therefore wins. */
const RESTORED_DROP_IN = `${DROP_IN_FOLDER}/40-slipway-restored.yaml`;
/** These are dual-stack or chosen by hand at times, and k3s must get them back just so: read after it. */
const RESTORED_RANGES = `${DROP_IN_FOLDER}/52-slipway-restored.yaml`;

const RANGES = ['cluster-cidr', 'service-cidr', 'cluster-dns'];
/** True only of the old host, or of how it joined; or set by Slipway from settings that the backup also holds. */
const NOT_CARRIED =
  /^(node-(name|ip|external-ip)|flannel-iface|(bind|advertise)-address|server|(agent-)?token-file|token|data-dir|resolv-conf|private-registry|snapshotter|selinux|prefer-bundled-bin|write-kubeconfig.*|default-local-storage-path|cluster-(init|reset.*)|config)$/;
const TAINTS = 'node-taint';
const COMMA_LISTS = [TAINTS, 'node-label', 'tls-san', 'disable'];

/** Gives a new host the backup's options. Slipway's own drop-in must be there already. `saved` are the backup's settings. */
export async function placeRestoredOptions(k3s: K3sBackup, saved: Settings): Promise<void> {
  for (const file of [RESTORED_DROP_IN, RESTORED_RANGES]) await removeFile(file);
  const own = await optionsInForce();
  const files = restoredOptions(k3s, saved, own);
  const taints = itemsOf(TAINTS, own.get(TAINTS));
  if (newItems(TAINTS, taints, []).length < taints.length) {
    // The user's files have a taint of the settings too. An empty list hides theirs, and shows what later files add.
    await writeAtomically(RESTORED_DROP_IN, dropInText({ [TAINTS]: [] }));
    const later = (await optionsInForce()).get(TAINTS);
    files[RESTORED_DROP_IN] = { [TAINTS]: newItems(TAINTS, taints, later), ...files[RESTORED_DROP_IN] };
  }
  for (const [file, options] of Object.entries(files))
    if (Object.keys(options).length > 0) await writeAtomically(file, dropInText(options));
}

/**
 * The options that a new host needs to be the same server, by the file that they go in. What the settings gave, or
 * the host has among its `own`, is left out: a second copy would be doubled, or outlive a change to the first.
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
      ranges[name] = values.length === 1 ? values[0] : values;
    } else if (COMMA_LISTS.includes(name) || name.endsWith('-arg') || values.length > 1) {
      const items = newItems(name, values, [...(bySetting[name] ?? []), ...(own.get(name) ?? [])]);
      if (items.length > 0) carried[`${name}+`] = items;
    } else {
      const [value = ''] = values;
      if (bySetting[name]?.includes(value) || own.get(name)?.at(-1) === value) continue;
      // k3s takes a bare `yes` for true, but not the quoted one that it would be written back as.
      carried[name] = value.replace(/^(yes|on)$/i, 'true').replace(/^(no|off)$/i, 'false');
    }
  }
  return { [RESTORED_DROP_IN]: carried, [RESTORED_RANGES]: ranges };
}

function itemsOf(name: string, values: string[] = []): string[] {
  return COMMA_LISTS.includes(name) ? values.flatMap((value) => value.split(',')) : values;
}

/** The items of a list that are not `present`, once each. k3s refuses two taints that differ only in their value. */
function newItems(name: string, values: string[], present?: string[]): string[] {
  const identity = (item: string): string => (name === TAINTS ? item.replace(/=[^:]*/, '') : item);
  const seen = new Set(itemsOf(name, present).map(identity));
  return itemsOf(name, values).filter((item) => !seen.has(identity(item)) && seen.add(identity(item)));
}
