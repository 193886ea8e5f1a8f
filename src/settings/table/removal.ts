import { boolean } from '../parsers.ts';
import type { Setting } from '../setting.ts';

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
