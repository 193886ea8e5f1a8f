import { matching, path } from '../kinds.ts';
import type { Setting } from '../setting.ts';

export const sshUser = matching(/^\w[\w.-]*$/, "a user's name");
export const sshNode = matching(
  /^(\w[\w.-]*@)?(\w[\w.-]*|\[[\da-fA-F:]+\])(:\d{1,5})?$/,
  'a node as SSH reaches it: [USER@]HOST[:PORT]',
);

export const STAGE_SETTINGS = {
  node: {
    help: 'A node to stage on, as [USER@]HOST[:PORT]',
    kind: sshNode,
    value: 'node',
    repeats: 'commas',
    otherwise: "Every node's InternalIP",
  },
  sshUser: { help: 'The user on the nodes', kind: sshUser, value: 'name', otherwise: "From ssh's configuration" },
  sshKey: { help: "That user's private key", kind: path, value: 'file', otherwise: "From ssh's configuration" },
} as const satisfies Record<string, Setting>;
