// Sets up NVKE's bootstrap host, with stand-ins for the checkout, nvkectl, clusterctl and nerdctl.
import { readFile } from 'node:fs/promises';
import { source } from '../../build/cache.ts';
import { kubernetesDirectory } from '../../build/tools.ts';
import type { Host } from '../../host/host.ts';
import { archiveOf, buildImage } from '../../images/build.ts';
import { items } from './items.ts';

export const CHECKOUT = '/srv/nvke/checkout';

const scripts = {
  '/srv/nvke/common.sh': 'common.sh',
  '/usr/local/bin/nvkectl': 'nvkectl.sh',
  '/usr/local/bin/clusterctl': 'clusterctl.sh',
  '/usr/local/bin/nerdctl': 'nerdctl.sh',
  [`${CHECKOUT}/deploy/check-site.sh`]: 'check-site.sh',
  [`${CHECKOUT}/deploy/nvke-deploy.sh`]: 'nvke-deploy.sh',
  [`${CHECKOUT}/controller/hack/apply-capi-spiffe-exec-auth.sh`]: 'patch.sh',
};

function checkoutFiles() {
  const files = {
    'make/tool-versions.mk': 'CAPI_VERSION ?= v1.13.6\n',
    'controller/deploy/charts/controller/Chart.yaml': 'name: nvke-controller\n',
    'controller/profiles/example/Dockerfile': 'FROM scratch\n',
    'deploy/nico/nvke-deploy.yaml': `items:\n${items.map(([item]) => `  - {name: ${item}, type: helm}\n`).join('')}`,
  };
  for (const [item, name, namespace, templates] of items) {
    files[`deploy/nico/${item}/release.yaml`] = `release: { name: ${name}, namespace: ${namespace} }\n`;
    files[`deploy/nico/${item}/chart/Chart.yaml`] = JSON.stringify({ apiVersion: 'v2', name, version: '1.0.0' });
    files[`deploy/nico/${item}/chart/templates/all.yaml`] = `${templates.join('\n---\n')}\n`;
  }
  return files;
}

/** Builds a small image, and unpacks it into a directory on the host. */
export async function unpackImage(host: Host, name: string, directory: string) {
  const input = await readFile(await archiveOf(name, await buildImage({ name, files: { '/name': name } })));
  await host.must(`rm -rf ${directory}; mkdir -p ${directory}; tar -xC ${directory}`, { input });
}

export async function setUpBootstrapHost(host: Host) {
  for (const [path, file] of Object.entries(scripts)) {
    const text = (await source(`apps/nvke/${file}`)).replace(
      '/opt/lab/bin/kubectl',
      `${kubernetesDirectory()}/kubectl`,
    );
    await host.write(path, text, { mode: 0o755 });
  }
  const write = `for (const [path, text] of Object.entries(JSON.parse(fs.readFileSync(0)))) {
    fs.mkdirSync(require('path').dirname(path), { recursive: true });
    fs.writeFileSync(path, text);
  }`;
  await host.must(['node', '-e', write], { cwd: CHECKOUT, input: JSON.stringify(checkoutFiles()) });
  await unpackImage(host, 'controller', '/srv/nvke/images/nke-controller_latest');
  await unpackImage(host, 'profiles', `${CHECKOUT}/controller/profiles/example/image`);
}
