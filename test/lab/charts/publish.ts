// Stand-ins for the charts of monitoring and the essential add-ons, at the real repositories' addresses.
import { mkdir, readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { PINNED_CHARTS } from '../../../src/download/versions.ts';
import { layer, sha256File, source } from '../build/cache.ts';
import { buildImage } from '../images/build.ts';
import type { Publisher } from '../mirror/publisher.ts';
import { labSource } from '../paths.ts';
import { must } from '../process.ts';

function crd(group: string, kind: string, plural: string, { scope = 'Namespaced', version = 'v1', padding = 0 } = {}) {
  const openAPIV3Schema = {
    type: 'object',
    description: 'x'.repeat(padding),
    'x-kubernetes-preserve-unknown-fields': true,
  };
  return {
    apiVersion: 'apiextensions.k8s.io/v1',
    kind: 'CustomResourceDefinition',
    metadata: { name: `${plural}.${group}` },
    spec: {
      group,
      scope,
      names: { kind, plural },
      versions: [{ name: version, served: true, storage: true, schema: { openAPIV3Schema } }],
    },
  };
}

const charts = {
  'kube-prometheus-stack': {
    repository: 'prometheus-community.github.io/helm-charts',
    // Like the real ones, its archive is on another host, and its CRD is too big for client-side apply.
    archives: 'github.com/prometheus-community/helm-charts/releases/download',
    crds: [
      crd('monitoring.coreos.com', 'Prometheus', 'prometheuses', { padding: 270_000 }),
      crd('monitoring.coreos.com', 'Alertmanager', 'alertmanagers'),
      crd('monitoring.coreos.com', 'ServiceMonitor', 'servicemonitors'),
    ],
  },
  loki: { repository: 'grafana-community.github.io/helm-charts' },
  alloy: { repository: 'grafana.github.io/helm-charts' },
  'metrics-server': { repository: 'kubernetes-sigs.github.io/metrics-server' },
  vpa: { repository: 'charts.fairwinds.com/stable' },
  traefik: {
    repository: 'traefik.github.io/charts',
    crds: [crd('traefik.io', 'IngressRouteTCP', 'ingressroutetcps', { version: 'v1alpha1' })],
  },
  'cert-manager': {
    repository: 'charts.jetstack.io',
    crds: [
      crd('cert-manager.io', 'Certificate', 'certificates'),
      crd('cert-manager.io', 'Issuer', 'issuers'),
      crd('cert-manager.io', 'ClusterIssuer', 'clusterissuers', { scope: 'Cluster' }),
    ],
  },
};

export const prometheusImage = () =>
  buildImage({ name: 'prometheus', programs: ['/usr/bin/prometheus'], entrypoint: ['/usr/bin/prometheus'] });

/** The path on this machine of a stand-in's archive. */
export async function chartArchive(name: keyof typeof charts) {
  const original = join(labSource, 'charts', name);
  const files = {
    'Chart.yaml': JSON.stringify({ apiVersion: 'v2', name, version: PINNED_CHARTS[name] }),
    'templates/_shared.tpl': await source('charts/_shared.tpl'),
  };
  for (const each of charts[name].crds ?? []) files[`crds/${each.metadata.name}.yaml`] = JSON.stringify(each);
  for (const path of await readdir(original, { recursive: true })) {
    if (/\.(yaml|tpl)$/.test(path)) files[path] = await readFile(join(original, path), 'utf8');
  }
  const directory = await layer('chart', files, async (directory) => {
    for (const [path, text] of Object.entries(files)) {
      await mkdir(dirname(join(directory, name, path)), { recursive: true });
      await writeFile(join(directory, name, path), text);
    }
    await must(['tar', '-czf', join(directory, 'chart.tgz'), '-C', directory, name]);
    await rm(join(directory, name), { recursive: true });
  });
  return join(directory, 'chart.tgz');
}

export const publishCharts: Publisher = async () => {
  const files = {};
  for (const [name, { repository, archives }] of Object.entries(charts)) {
    const version = PINNED_CHARTS[name];
    const file = await chartArchive(name);
    const path = archives ? `${archives}/${name}-${version}/${name}-${version}.tgz` : `charts/${name}-${version}.tgz`;
    const entry = { name, version, digest: await sha256File(file), urls: [archives ? `https://${path}` : path] };
    files[archives ? path : `${repository}/${path}`] = { file };
    files[`${repository}/index.yaml`] = JSON.stringify({ apiVersion: 'v1', entries: { [name]: [entry] } });
  }
  return files;
};
