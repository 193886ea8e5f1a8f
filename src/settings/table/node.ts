import * as kinds from '../parsers.ts';
import type { Setting } from '../setting.ts';

/** This machine as a node of a k3s cluster. */
export const NODE_SETTINGS = {
  nodeName: {
    help: "This node's name",
    parser: kinds.dnsName,
    value: 'name',
    variables: ['K3S_NODE_NAME'],
    otherwise: 'The host name',
    remember: 'host',
  },
  nodeIp: {
    help: 'The address at which other nodes reach this one',
    parser: kinds.ipAddress,
    value: 'address',
    otherwise: 'From the host',
    remember: 'host',
  },
  dataDir: {
    help: "k3s's data folder",
    parser: kinds.path,
    value: 'folder',
    variables: ['K3S_DATA_DIR'],
    default: '/var/lib/rancher/k3s',
    remember: 'host',
  },
  publicAddress: {
    help: 'The address for the certificate and the join line',
    parser: kinds.hostOrAddress,
    value: 'address',
    variables: ['SERVER_IP'],
    otherwise: "The node's address",
    remember: 'host',
  },
  wireguard: {
    help: 'Encrypt traffic between nodes with WireGuard',
    parser: kinds.boolean,
    default: false,
    remember: 'host',
  },
} as const satisfies Record<string, Setting>;
