import { DROP_IN_FOLDER } from '../../distros/k3s/layout.ts';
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

/** The options that a new host needs to be the same server, by the file that they go in. */
export function restoredOptions({ options }: K3sBackup, settings: Settings): Record<string, Record<string, unknown>> {
  const bySetting = [settings.ingress === false && 'traefik', settings.metricsServer === false && 'metrics-server'];
  const disable = options.disable?.flatMap((names) => names.split(',')).filter((name) => !bySetting.includes(name));
  const backend = settings.wireguard ? [] : options['flannel-backend'];
  const carried = Object.entries({ ...options, disable, 'flannel-backend': backend }).flatMap(([name, values = []]) =>
    values.length > 0 && !NOT_CARRIED.test(name) ? [[name, values.length === 1 ? values[0] : values] as const] : [],
  );
  return {
    [RESTORED_DROP_IN]: Object.fromEntries(carried.filter(([name]) => !RANGES.includes(name))),
    [RESTORED_RANGES]: Object.fromEntries(carried.filter(([name]) => RANGES.includes(name))),
  };
}
