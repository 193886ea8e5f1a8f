// What a default install on k3s downloads, in MB. docs/performance.md says which sizes are assumptions.

export const K3S_MB = 75;

/** The stand-in for k3s needs none of these, so the benchmark adds a pod for each. */
export const SYSTEM_IMAGES = {
  'rancher/mirrored-coredns-coredns': 21,
  'rancher/local-path-provisioner': 19,
  'rancher/mirrored-metrics-server': 20,
  'rancher/klipper-helm': 71,
  'rancher/klipper-lb': 5,
  'rancher/mirrored-library-traefik': 53,
};

export const PROMETHEUS_MB = 153;

/** The first image replaces BusyBox in the stand-in's own workload. Each of the others gets an idle pod. */
export const CHARTS = {
  'kube-prometheus-stack': {
    index: 6,
    archive: 0.9,
    images: {
      'grafana/grafana': 348,
      'kiwigrid/k8s-sidecar': 29,
      'prometheus/alertmanager': 35,
      'prometheus/node-exporter': 13,
      'prometheus-operator/prometheus-operator': 20,
      'prometheus-operator/prometheus-config-reloader': 14,
      'kube-state-metrics/kube-state-metrics': 18,
    },
  },
  loki: { index: 1, archive: 0.2, images: { 'grafana/loki': 41 } },
  alloy: { index: 4, archive: 0.1, images: { 'grafana/alloy': 150 } },
  vpa: { index: 1, archive: 0.1, images: { 'autoscaling/vpa-recommender': 20, 'autoscaling/vpa-updater': 20 } },
  'cert-manager': {
    index: 0.5,
    archive: 0.2,
    images: {
      'jetstack/cert-manager-controller': 21,
      'jetstack/cert-manager-webhook': 18,
      'jetstack/cert-manager-cainjector': 15,
      'jetstack/cert-manager-startupapicheck': 14,
    },
  },
};
