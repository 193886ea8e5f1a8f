import { unwrap } from '../input.ts';
import { boolean, dnsLabel, dnsName, InvalidValue, oneOf, type Parser, path } from '../parsers.ts';
import { onByDefault, type Setting } from '../setting.ts';
import { ALERT_SETTINGS } from './alerts.ts';

/** The Helm releases of monitoring and of the essentials. */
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

/** In place of a file, it forgets the values that were given before. */
export const NO_VALUES = 'none';

/** What people take for releases, with the key under which kube-prometheus-stack has its values. */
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
      `${release} is a part of the release kube-prometheus-stack. Put its values under the key ${key}, and give kube-prometheus-stack=FILE.${shortcut}`,
    );
  }
  return `${oneOf(COMPONENT_NAMES)(release)}=${file.toLowerCase() === NO_VALUES ? NO_VALUES : path(file)}`;
};

const essential = (what: string, variable: string) =>
  ({
    help: `Include ${what}`,
    parser: boolean,
    variables: [variable],
    otherwise: 'On for a cluster that Slipway makes',
    remember: 'cluster',
  }) as const satisfies Setting;

export const MONITORING_SETTINGS = {
  monitoring: {
    help: 'Install Prometheus, Loki and Grafana',
    parser: boolean,
    variables: ['INSTALL_MONITORING'],
    otherwise: 'On for a cluster that Slipway makes, off for an existing one',
    remember: 'cluster',
  },
  monitoringNamespace: {
    help: "Monitoring's namespace",
    parser: dnsLabel,
    value: 'name',
    variables: ['MONITORING_NAMESPACE'],
    default: 'pipeops-monitoring',
    remember: 'cluster',
  },
  monitoringPersistence: {
    ...onByDefault('Keep metrics, logs and dashboards on volumes'),
    variables: ['SLIPWAY_MONITORING_PERSISTENCE'],
    remember: 'cluster',
  },
  monitoringStorageClass: {
    help: "The storage class of monitoring's volumes",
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
    help: 'Your Helm values for one release, which the cluster remembers; RELEASE=none forgets them',
    parser: releaseAndFile,
    value: 'release=file',
    repeats: true,
  },
  ...ALERT_SETTINGS,
} as const satisfies Record<string, Setting>;
