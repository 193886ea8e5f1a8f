import * as kinds from '../parsers.ts';
import type { Setting } from '../setting.ts';

/** These are for the machine that runs the fleet, and never reach a host's own Slipway. */
export const FLEET_SETTINGS = {
  fleetFile: { help: 'The fleet file', parser: kinds.path, flag: 'file', value: 'file', otherwise: './fleet.yaml' },
  concurrency: {
    help: 'How many hosts to work on at once',
    parser: kinds.integer(1, 256),
    value: 'count',
    default: 16,
  },
  upgradeBatch: {
    help: 'How many workers to drain and upgrade at once',
    parser: kinds.integer(1, 256),
    value: 'count',
    otherwise: 'A quarter of them',
  },
  prune: { help: 'Drain and remove hosts that were dropped from the file', parser: kinds.boolean, default: false },
  acceptNewHostKeys: {
    help: 'Trust the SSH key of a host that is not known yet',
    parser: kinds.boolean,
    default: false,
  },
  sudoPassword: {
    help: 'A file that holds the password for sudo on the hosts',
    parser: kinds.text,
    flag: 'sudo-password-file',
    value: 'file',
    variables: ['SLIPWAY_SUDO_PASSWORD'],
    otherwise: 'Asked for once',
    secret: true,
  },
  saveKubeconfig: { help: "Write the cluster's kubeconfig to this new file", parser: kinds.path, value: 'file' },
} as const satisfies Record<string, Setting>;
