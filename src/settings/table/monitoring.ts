import { boolean, dnsLabel } from '../kinds.ts';
import type { Setting } from '../setting.ts';

export const MONITORING_SETTINGS = {
  monitoring: {
    help: 'Install Prometheus, Loki and Grafana',
    kind: boolean,
    variables: ['INSTALL_MONITORING'],
    otherwise: 'On for a cluster that Slipway makes, off for an existing one',
    remember: 'cluster',
  },
  monitoringNamespace: {
    help: "Monitoring's namespace",
    kind: dnsLabel,
    value: 'name',
    variables: ['MONITORING_NAMESPACE'],
    default: 'pipeops-monitoring',
    remember: 'cluster',
  },
  ingress: {
    help: 'Have an ingress controller, Traefik',
    kind: boolean,
    variables: ['SLIPWAY_INGRESS'],
    otherwise: 'On for a cluster that Slipway makes',
    remember: 'cluster',
  },
  metricsServer: {
    help: 'Have metrics-server',
    kind: boolean,
    variables: ['SLIPWAY_METRICS_SERVER'],
    otherwise: 'On for a cluster that Slipway makes',
    remember: 'cluster',
  },
} as const satisfies Record<string, Setting>;
