import { matching, path } from '../parsers.ts';
import type { Setting } from '../setting.ts';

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
  sshKey: { help: "That user's private key", parser: path, value: 'file', otherwise: "From ssh's configuration" },
} as const satisfies Record<string, Setting>;
