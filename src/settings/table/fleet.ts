import { integer, matching, text } from '../parsers.ts';
import { filePath, offByDefault, type Setting } from '../setting.ts';

/** These are for the machine that runs the fleet, and never reach a host's own Slipway. */
export const FLEET_SETTINGS = {
  fleetFile: { ...filePath('The fleet file'), flag: 'file', otherwise: './fleet.yaml' },
  concurrency: {
    help: 'How many hosts to work on at once',
    parser: integer(1, 256),
    value: 'count',
    default: 16,
  },
  upgradeBatch: {
    help: 'How many workers to drain and upgrade at once',
    parser: integer(1, 256),
    value: 'count',
    otherwise: 'A quarter of them',
  },
  prune: offByDefault('Drain and remove hosts that were dropped from the file'),
  acceptNewHostKeys: offByDefault('Trust the SSH key of a host that is not known yet'),
  sudoPassword: {
    help: 'A file that holds the password for sudo on the hosts',
    parser: text,
    flag: 'sudo-password-file',
    value: 'file',
    variables: ['SLIPWAY_SUDO_PASSWORD'],
    otherwise: 'Asked for once',
    secret: true,
  },
  saveKubeconfig: filePath("Write the cluster's kubeconfig to this new file"),
} as const satisfies Record<string, Setting>;

export const sshUser = matching(/^\w[\w.-]*$/, "a user's name");
export const sshNode = matching(
  /^(\w[\w.-]*@)?(\w[\w.-]*|\[[\da-fA-F:]+\])(:\d{1,5})?$/,
  'a node as SSH reaches it: [USER@]HOST[:PORT]',
);

export const STAGE_SETTINGS = {
  node: {
    help: 'A node to stage on, as [USER@]HOST[:PORT]',
    parser: sshNode,
    value: 'node',
    repeats: 'commas',
    otherwise: "Every node's InternalIP",
  },
  sshUser: { help: 'The user on the nodes', parser: sshUser, value: 'name', otherwise: "From ssh's configuration" },
  sshKey: { ...filePath("That user's private key"), otherwise: "From ssh's configuration" },
} as const satisfies Record<string, Setting>;
