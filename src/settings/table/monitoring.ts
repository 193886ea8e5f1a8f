import { unwrap } from '../input.ts';
import { boolean, dnsLabel, dnsName, InvalidValue, oneOf, type Parser, path } from '../parsers.ts';
import { onByDefault, type Setting } from '../setting.ts';
import { ALERT_SETTINGS } from './alerts.ts';

/** The Helm releases of monitoring and of the essential add-ons. */
const COMPONENT_NAMES = [
  'kube-prometheus-stack',
  'loki',
  'alloy',
  'metrics-server',
  'vpa',
  'traefik',
  'cert-manager',
] as const;
export type ComponentName = (typeof COMPONENT_NAMES)[number];

/** Passing this value instead of a file removes the values that were stored earlier. */
export const NO_VALUES = 'none';

/** Names that users mistake for releases, each with the key of its values in kube-prometheus-stack. */
const PARTS_OF_STACK = new Map([
  ['alertmanager', 'alertmanager'],
  ['prometheus', 'prometheus'],
  ['grafana', 'grafana'],
  ['kube-state-metrics', 'kube-state-metrics'],
  ['node-exporter', 'prometheus-node-exporter'],
]);

const releaseAndFile: Parser<string> = (value) => {
  const [, release, file] = /^([^=]+)=(.*\S.*)$/.exec(value)?.map(unwrap) ?? [];
  if (!release || !file) throw new InvalidValue('must be RELEASE=FILE, such as loki=values.yaml');
  const key = PARTS_OF_STACK.get(release.toLowerCase());
  if (key) {
    const shortcut = key === 'alertmanager' ? ' To send alerts to a webhook, --alert-webhook-file is enough.' : '';
    throw new InvalidValue(
      `${release} is a part of the release kube-prometheus-stack. Put its values under the key ${key}, and pass kube-prometheus-stack=FILE.${shortcut}`,
    );
  }
  return `${oneOf(COMPONENT_NAMES)(release)}=${file.toLowerCase() === NO_VALUES ? NO_VALUES : path(file)}`;
};

const essential = (what: string, variable: string) =>
  ({
    help: `Include ${what}`,
    parser: boolean,
    variables: [variable],
    otherwise: 'On for a cluster that Slipway creates',
    remember: 'cluster',
  }) as const satisfies Setting;

export const MONITORING_SETTINGS = {
  monitoring: {
    help: 'Install Prometheus, Loki and Grafana',
    parser: boolean,
    variables: ['INSTALL_MONITORING'],
    otherwise: 'On for a cluster that Slipway creates, off for an existing one',
    remember: 'cluster',
  },
  monitoringNamespace: {
    help: 'The namespace for monitoring',
    parser: dnsLabel,
    value: 'name',
    variables: ['MONITORING_NAMESPACE'],
    default: 'pipeops-monitoring',
    remember: 'cluster',
  },
  monitoringPersistence: {
    ...onByDefault('Store metrics, logs and dashboards on persistent volumes'),
    variables: ['SLIPWAY_MONITORING_PERSISTENCE'],
    remember: 'cluster',
  },
  monitoringStorageClass: {
    help: 'The StorageClass of the monitoring PVCs',
    parser: dnsName,
    value: 'name',
    variables: ['SLIPWAY_MONITORING_STORAGE_CLASS'],
    otherwise: "The cluster's default",
    remember: 'cluster',
  },
  ingress: essential('an ingress controller, Traefik', 'SLIPWAY_INGRESS'),
  metricsServer: essential('metrics-server', 'SLIPWAY_METRICS_SERVER'),
  vpa: essential('the Vertical Pod Autoscaler', 'SLIPWAY_VPA'),
  certManager: essential('cert-manager', 'SLIPWAY_CERT_MANAGER'),
  componentValues: {
    help: 'Your Helm values for one release, stored in the cluster for later runs; RELEASE=none removes them',
    parser: releaseAndFile,
    value: 'release=file',
    repeats: true,
  },
  ...ALERT_SETTINGS,
} as const satisfies Record<string, Setting>;
