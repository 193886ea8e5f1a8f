import * as kinds from '../kinds.ts';
import type { Setting } from '../setting.ts';

export const JOIN_SETTINGS = {
  server: { help: 'The k3s server to join', kind: kinds.url, value: 'url', variables: ['K3S_URL'], remember: 'host' },
  joinToken: {
    help: 'A file that holds the join token',
    kind: kinds.token,
    flag: 'join-token-file',
    value: 'file',
    variables: ['K3S_TOKEN'],
    secret: true,
  },
  nodeType: {
    help: 'When agent, install joins as a worker',
    kind: kinds.oneOf(['server', 'agent'], { worker: 'agent' }),
    flag: false,
    variables: ['NODE_TYPE'],
    default: 'server',
  },
  ttl: { help: 'How long the join token lasts', kind: kinds.duration, value: 'time', otherwise: '1h' },
} as const satisfies Record<string, Setting>;
