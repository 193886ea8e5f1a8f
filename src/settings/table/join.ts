import * as kinds from '../parsers.ts';
import type { Setting } from '../setting.ts';

const NAME = '[A-Za-z0-9]([\\w.-]{0,61}[A-Za-z0-9])?';
const KEY = `([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?/)?${NAME}`;

export const label = kinds.matching(new RegExp(`^${KEY}=(${NAME})?$`), 'a Kubernetes label such as disk=ssd');
export const taint = kinds.matching(
  new RegExp(`^${KEY}(=(${NAME})?)?:(NoSchedule|PreferNoSchedule|NoExecute)$`),
  'a taint such as gpu=true:NoSchedule (or PreferNoSchedule, or NoExecute)',
);

export const JOIN_SETTINGS = {
  server: { help: 'The k3s server to join', parser: kinds.url, value: 'url', variables: ['K3S_URL'], remember: 'host' },
  joinToken: {
    help: 'A file that holds the join token',
    parser: kinds.token,
    flag: 'join-token-file',
    value: 'file',
    variables: ['K3S_TOKEN'],
    secret: true,
  },
  nodeType: {
    help: 'When agent, install joins as a worker',
    parser: kinds.oneOf(['server', 'agent'], { worker: 'agent' }),
    flag: false,
    variables: ['NODE_TYPE'],
    default: 'server',
  },
  ttl: { help: 'How long the join token lasts', parser: kinds.duration, value: 'time', otherwise: '1h' },
  tokenDescription: { help: 'What `token list` says of the join token', parser: kinds.text, value: 'text' },
  clusterInit: {
    help: "Keep k3s's data in etcd, so that more servers can join",
    parser: kinds.boolean,
    variables: ['K3S_CLUSTER_INIT'],
    default: false,
    remember: 'host',
  },
  nodeLabel: {
    help: 'A label that this k3s node starts with',
    parser: label,
    value: 'key=value',
    repeats: 'commas',
    remember: 'host',
  },
  nodeTaint: {
    help: 'A taint that this k3s node starts with',
    parser: taint,
    value: 'key=value:effect',
    repeats: 'commas',
    remember: 'host',
  },
} as const satisfies Record<string, Setting>;
