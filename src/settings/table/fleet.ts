import { integer, matching, text } from '../parsers.ts';
import { filePath, offByDefault, type Setting } from '../setting.ts';

/** These settings apply to the machine that runs the fleet command. They are never passed to Slipway on a host. */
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
    otherwise: 'A quarter of the workers',
  },
  prune: offByDefault('Drain and remove hosts that are no longer in the fleet file'),
  acceptNewHostKeys: offByDefault('Trust the SSH key of a host that is not known yet'),
  sudoPassword: {
    help: 'A file that contains the password for sudo on the hosts',
    parser: text,
    flag: 'sudo-password-file',
    value: 'file',
    variables: ['SLIPWAY_SUDO_PASSWORD'],
    otherwise: 'Slipway prompts once',
    secret: true,
  },
  saveKubeconfig: filePath("Write the cluster's kubeconfig to this new file"),
} as const satisfies Record<string, Setting>;

export const sshUser = matching(/^\w[\w.-]*$/, "a user's name");
export const sshNode = matching(
  /^(\w[\w.-]*@)?(\w[\w.-]*|\[[\da-fA-F:]+\])(:\d{1,5})?$/,
  'an SSH destination: [USER@]HOST[:PORT]',
);

export const STAGE_SETTINGS = {
  node: {
    help: 'A node to stage on, as [USER@]HOST[:PORT]',
    parser: sshNode,
    value: 'node',
    repeats: 'commas',
    otherwise: "Every node's InternalIP",
  },
  sshUser: { help: 'The SSH user on the nodes', parser: sshUser, value: 'name', otherwise: "From ssh's configuration" },
  sshKey: { ...filePath("The SSH user's private key"), otherwise: "From ssh's configuration" },
} as const satisfies Record<string, Setting>;
