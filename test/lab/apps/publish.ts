// Publishes stand-ins for the apps' manifests, charts and images at the vendors' addresses in a lab.
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { PINNED_APPS } from '../../../src/download/versions.ts';
import { layer, sha256File, source } from '../build/cache.ts';
import { bundle } from '../build/standins.ts';
import { certificatesLayer } from '../build/system.ts';
import { buildImage, type Host, type Lab } from '../index.ts';
import { must } from '../process.ts';
import * as own from './manifests.ts';

/** Returns the path on this machine of a .tar.gz that contains the files in one directory. */
async function archive(top: string, files: Record<string, string>) {
  const directory = await layer('app-archive', [top, files], async (directory) => {
    for (const [path, text] of Object.entries(files)) {
      await mkdir(dirname(join(directory, top, path)), { recursive: true });
      await writeFile(join(directory, top, path), text);
    }
    await must(['tar', '-czf', join(directory, 'archive.tgz'), '-C', directory, top]);
  });
  return join(directory, 'archive.tgz');
}

const chart = (name: string, version: string, files: Record<string, string>) =>
  archive(name, { 'Chart.yaml': JSON.stringify({ apiVersion: 'v2', name, version }), ...files });

export async function publishChartRepository(lab: Lab, repository: string, charts: [string, string, string][]) {
  const entries = {};
  for (const [name, version, template] of charts) {
    const file = await chart(name, version, { 'templates/all.yaml': template });
    entries[name] = [{ name, version, digest: await sha256File(file), urls: [`${name}.tgz`] }];
    await lab.mirror.publish({ [`${repository}/${name}.tgz`]: { file } });
  }
  await lab.mirror.publish({ [`${repository}/index.yaml`]: JSON.stringify({ apiVersion: 'v1', entries }) });
}

export function publishJumpstarter(lab: Lab, version: string, installer: string) {
  return lab.mirror.publish({
    [`github.com/jumpstarter-dev/jumpstarter/releases/download/${version}/operator-installer.yaml`]: installer,
  });
}

export async function publishKleym(lab: Lab, ref: string, deployment: string, monitor: string) {
  const file = await archive(`kleym-${ref}`, {
    'deployment/kustomization.yaml': 'resources: [../config/default]',
    'config/default/kustomization.yaml': 'resources: [all.yaml]',
    'config/default/all.yaml': deployment,
    'config/prometheus/kustomization.yaml': 'resources: [monitor.yaml]',
    'config/prometheus/monitor.yaml': monitor,
  });
  await lab.mirror.publish({ [`github.com/sonda-red/kleym/archive/${ref}.tar.gz`]: { file } });
}

/** `host` pushes kubenest's chart to the registry. */
export async function publishApps(lab: Lab, host: Host) {
  const program = `#!/usr/bin/node\n${await bundle('apps/operator.ts', 'cjs')}`;
  const image = await buildImage({
    name: 'operators',
    busybox: false,
    programs: ['/usr/bin/node'],
    files: {
      ...Object.fromEntries(['/manager', '/kleym-operator', '/kubenest-operator'].map((path) => [path, program])),
      '/opt/lab/ca.crt': await readFile(join(await certificatesLayer(), 'ca.crt'), 'utf8'),
    },
    user: '65532:65532',
  });
  const jumpstarterTags = ['0.8.1', PINNED_APPS.jumpstarter.slice(1)];
  for (const tag of jumpstarterTags)
    lab.registry.tag('busybox', `quay.io/jumpstarter-dev/jumpstarter-controller:${tag}`);
  for (const ref of [
    ...jumpstarterTags.map((tag) => `quay.io/jumpstarter-dev/jumpstarter-operator:${tag}`),
    ...['v0.8.0', 'v0.11.0', PINNED_APPS.kleym].map((tag) => `ghcr.io/sonda-red/kleym-operator:${tag}`),
    'ghcr.io/kubenesthq/operator:lab',
  ]) {
    await lab.registry.push(ref, image);
  }

  await publishJumpstarter(lab, PINNED_APPS.jumpstarter, own.jumpstarterInstaller);
  await publishKleym(lab, 'v0.11.0', own.kleymDeployment, own.kleymMonitor);
  await lab.mirror.publish({
    [`github.com/kubernetes-sigs/gateway-api-inference-extension/releases/download/${PINNED_APPS.inferenceExtension}/manifests.yaml`]:
      own.toYaml([own.inferencePoolCrd]),
    [`raw.githubusercontent.com/argoproj/argo-cd/${PINNED_APPS.argoCd}/manifests/install.yaml`]: own.argoCdInstall,
  });
  await publishChartRepository(lab, 'spiffe.github.io/helm-charts-hardened', [
    ['spire-crds', PINNED_APPS.spireCrds, own.toYaml([own.spiffeIdCrd])],
    ['spire', PINNED_APPS.spire, own.spireConfig],
  ]);

  for (const version of ['2.3.5', PINNED_APPS.kubenest]) {
    const file = await chart('kubenest-operator-2', version, {
      'templates/operator.yaml': await source('apps/kubenest-chart.tpl'),
      'values.yaml': 'argo-cd: { server: { service: { type: LoadBalancer } } }',
      'crds/stackdeploys.yaml': own.toYaml([own.crd('stackdeploys.apps.kubenest.io', 'StackDeploy', 'v1')]),
    });
    await host.write('/tmp/chart.tgz', await readFile(file));
    await host.must(
      '/opt/lab/bin/helm push /tmp/chart.tgz oci://registry.lab.test/kubenesthq/charts --ca-file /opt/lab/ca.crt',
    );
  }
}

/** Runs kubenest's backend and hub on the host, as kubenest.lab.test, until the lab stops. */
export async function startKubenest(lab: Lab, host: Host, apiToken: string, clusterId: string) {
  for (const file of ['server.key', 'server.crt']) {
    await host.write(`/srv/kubenest/${file}`, await readFile(join(await certificatesLayer(), file)));
  }
  await host.write('/srv/kubenest/backend.mjs', await bundle('apps/kubenest-backend.ts'));
  await lab.dns.set('kubenest.lab.test', host.address);
  const backend = host.spawn(['node', '/srv/kubenest/backend.mjs', '/srv/kubenest', apiToken, clusterId]);
  await backend.waitForText('listening on 8444');
  return backend;
}
