import type { Volumes } from './sizes.ts';

export const STACK = 'kube-prometheus-stack';

/** The Services and ports that the PipeOps agent looks for. */
export const ENDPOINTS = {
  prometheus: { service: `${STACK}-prometheus`, port: 9090 },
  grafana: { service: `${STACK}-grafana`, port: 3000 },
  loki: { service: 'loki', port: 3100 },
} as const;

/** The operator's PVC name contains the name of the Prometheus or Alertmanager twice. */
const operatorClaim = (kind: string): string => `${kind}-${STACK}-${kind}-db-${kind}-${STACK}-${kind}-0`;

export const CLAIM_NAMES: Record<keyof Volumes, string> = {
  prometheus: operatorClaim('prometheus'),
  alertmanager: operatorClaim('alertmanager'),
  grafana: `${STACK}-grafana`,
  loki: 'storage-loki-0',
};

export const GRAFANA_SECRET = { name: 'grafana-admin', userKey: 'admin-user', passwordKey: 'admin-password' } as const;

/** Labels the Secrets that `uninstall --keep-data` keeps together with the volumes. */
export const KEEP = { 'slipway/keep': 'true' } as const;
