import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { fullRun, type Host, type Lab, useLab, waitFor } from '../lab/index.ts';
import { installK3s } from '../lab/k3s/install.ts';
import { settings } from '../lab/settings.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { workspace } from './support/volumes.ts';

const TOKEN = settings.PIPEOPS_TOKEN;
// The vendor's objects have no place for a private CA.
const ADDRESS = 'http://api.lab.test';
const UNIT = '/etc/systemd/system/k3s.service';
const kubeconfig = '/etc/rancher/k3s/k3s.yaml';
/** The user gives nothing that the old agent already has. */
const env = { PIPEOPS_TOKEN: undefined, PIPEOPS_API_URL: undefined };
const COMPONENTS_ON = Object.fromEntries(
  ['INSTALL_MONITORING', 'SLIPWAY_INGRESS', 'SLIPWAY_METRICS_SERVER', 'SLIPWAY_VPA', 'SLIPWAY_CERT_MANAGER'].map(
    (name) => [name, 'true'],
  ),
);
const fixture = (name: string) => readFileSync(new URL(`../fixtures/vendor/${name}`, import.meta.url), 'utf8');

let host: Host;
const lab = useLab((lab) => startHost(lab, 'legacy'));

/** k3s with the options that the PipeOps script gives it. */
async function startHost(lab: Lab, name: string) {
  host = await lab.host(name);
  const registries = {
    mirrors: { '*': { endpoint: [settings.SLIPWAY_REGISTRY_MIRROR] } },
    configs: { 'registry.lab.test': { tls: { ca_file: settings.SLIPWAY_CA_FILE } } },
  };
  await host.write('/etc/rancher/k3s/registries.yaml', JSON.stringify(registries));
  await host.must('cp /etc/resolv.conf /etc/resolv.conf.k3s');
  const args = ['--disable=traefik', '--write-kubeconfig-mode', '644', '--resolv-conf', '/etc/resolv.conf.k3s'];
  await installK3s(host, { args: [...args, '--tls-san', host.address] });
  await waitFor(() => kubectl('-n kube-system wait --for=condition=Available deployment/coredns'));
  for (const file of ['Chart.yaml', 'templates/agent.yaml'])
    await host.write(`/root/chart/${file}`, fixture(`chart/${file}`));
}

const kubectl = (words: string, input?: string) => host.kubectl(words.split(' '), { kubeconfig, input });
const helm = (words: string) => host.must(`/opt/lab/bin/helm --kubeconfig ${kubeconfig} ${words}`);
const deployment = async (name = 'pipeops-agent', namespace = 'pipeops-system') =>
  JSON.parse(await kubectl(`-n ${namespace} get deployment ${name} -o json`));
const theAgent = async (name: string) =>
  waitFor(async () => {
    const connected = await lab.pipeops.connected();
    return connected.length === 1 && connected[0].name === name && connected[0];
  });
const identityOf = ({ agent_id, cluster_id }) => ({ agent_id, cluster_id });
/** Registered, and with that written down. */
async function settled(name: string) {
  const agent = await theAgent(name);
  await waitFor(async () => (await kubectl('get configmaps -A -o yaml')).includes(agent.cluster_id));
  return agent;
}

async function applyFixture(origin: 'script' | 'manifest') {
  await kubectl('apply -f -', fixture(`${origin}.yaml`).replace('THE_TOKEN', TOKEN).replace('THE_ADDRESS', ADDRESS));
  return settled(`from-${origin}`);
}

async function installChart(release: string, namespace: string) {
  await kubectl(`create namespace ${namespace}`);
  await helm(`install ${release} /root/chart -n ${namespace} --take-ownership --set token=${TOKEN},address=${ADDRESS}`);
  return settled('from-chart');
}

async function expectAdopted(old, namespace = 'pipeops-system') {
  const agent = await theAgent(old.name);
  expect(agent).toMatchObject({ ...identityOf(old), token: TOKEN, mode: 'resume' });
  expect(agent.hostname).not.toBe(old.hostname);
  expect((await deployment('pipeops-agent', namespace)).metadata.labels['app.kubernetes.io/managed-by']).toBe(
    'slipway',
  );
  expect(await kubectl(`-n ${namespace} get configmaps,deployments -o yaml`)).not.toContain(TOKEN);
  const secrets = (await kubectl(`-n ${namespace} get secrets -o name`)).trim().split('\n');
  expect(secrets).toEqual(['secret/pipeops-agent-config', 'secret/pipeops-agent-secrets']);
  expect(changed(await succeed(host, ['install'], { env }))).toEqual([]);
}

async function expectUninstalled() {
  await succeed(host, ['uninstall', '--force'], { env });
  expect(await kubectl('get namespaces,clusterroles,clusterrolebindings -o name')).not.toContain('pipeops');
}

test("the manifest's agent is restored if the new one fails, and is otherwise adopted with its settings", async () => {
  const first = await applyFixture('manifest');
  const failed = await slipwayJson(host, ['install'], { env: { ...env, PIPEOPS_TOKEN: 'a-token-that-is-refused' } });
  expect(failed.error, failed.stderr).toMatchObject({ code: 'agent-token-refused' });
  expect(failed.error.message).toContain('restored, and the agent has registered again');
  expect((await deployment()).spec.template.spec.containers[0].env[0].name).toBe('PIPEOPS_AGENT_ID');
  const old = await settled('from-manifest');
  expect(old.cluster_id).toBe(first.cluster_id);

  const result = await succeed(host, ['install'], { env });
  expect(result.findings.map(({ id }) => id)).toContain('agent.adopt');
  expect(result.settings).toMatchObject({ apiUrl: ADDRESS, logLevel: 'debug', ingressSync: true, autoInstall: false });
  await expectAdopted(old);
  const [container] = (await deployment()).spec.template.spec.containers;
  expect(container).toMatchObject({
    image: expect.stringMatching(/:main-90d1e8e$/),
    resources: { limits: { memory: '700Mi' } },
  });
  expect(
    await kubectl('-n pipeops-system get configmap pipeops-agent-config -o jsonpath={.data.config\\.yaml}'),
  ).toMatch(/team: "payments"[\s\S]*timeout: "45s"/);
  expect(await kubectl('-n pipeops-system get secret pipeops-agent-config -o yaml')).toContain('SKIP_GEOIP');
  await expectUninstalled();
});

test("a chart's agent with other names is adopted, although the run is killed while no agent exists", async () => {
  const old = await installChart('prod', 'pipeops-prod');
  // It holds the old pod, and so the takeover, at the point where the old Deployment is gone.
  const finalizers = (value: string) =>
    kubectl(`-n pipeops-prod patch pod ${old.hostname} --type=merge -p {"metadata":{"finalizers":${value}}}`);
  await finalizers('["example.com/hold"]');
  const running = host.spawnSlipway(['install'], { env, input: '' });
  await waitFor(async () => running.exited || (await kubectl('-n pipeops-prod get deployments -o name')) === '');
  expect(running.exited, running.stderr).toBeFalsy();
  await running.signal('SIGKILL');
  await running.done;
  await finalizers('null');

  const result = await succeed(host, ['install'], { env });
  expect(result.settings).toMatchObject({ namespace: 'pipeops-prod', clusterName: 'from-chart', ingressSync: false });
  await expectAdopted(old, 'pipeops-prod');
  expect(await helm('list -A -q')).toBe('');
  expect(await kubectl('get namespace pipeops-prod -o yaml')).not.toMatch(/helm/i);
  expect(await kubectl('get all,configmaps,serviceaccounts,clusterroles -A -o name')).not.toContain(
    'prod-pipeops-agent',
  );
  await expectUninstalled();
});

test.runIf(fullRun)("a chart's agent with the usual names is adopted", async () => {
  const old = await installChart('pipeops-agent', 'pipeops-system');
  await succeed(host, ['install'], { env });
  await expectAdopted(old);
  expect(await kubectl('get clusterrole pipeops-agent -o yaml')).not.toContain('meta.helm.sh');
  await expectUninstalled();
});

test("uninstalling a chart's agent with --keep-data keeps its namespace and identity for the next install", async () => {
  const old = await installChart('prod', 'pipeops-system');
  await succeed(host, ['uninstall', '--force', '--keep-data'], { env });
  expect(await helm('list -A -q')).toBe('');
  expect(await kubectl('-n pipeops-system get secrets,deployments -o name')).toBe('');
  await succeed(host, ['install', '--cluster-name', 'again']);
  expect(await theAgent('again')).toMatchObject(identityOf(old));
  await expectUninstalled();
});

test('the output of `render`, edited and applied with kubectl, is adopted', async () => {
  const { stdout } = await host.slipway(['render']);
  await kubectl('apply -f -', stdout.replace('your-token-here', TOKEN).replace('"default-cluster"', '"from-render"'));
  const old = await settled('from-render');
  await succeed(host, ['install'], { env });
  await expectAdopted(old);
  await expectUninstalled();
});

test.runIf(fullRun)("the script's agent is uninstalled without being adopted first", async () => {
  await applyFixture('script');
  await expectUninstalled();
});

test("the script's install is adopted without changing k3s, and its volumes survive the removal of k3s", async () => {
  const old = await applyFixture('script');
  const shop = workspace(host, 'shop', { env: { KUBECONFIG: kubeconfig } });
  const bytes = await shop.fill('orders');
  expect(await host.must('ls /var/lib/rancher/k3s/storage')).toContain('shop_orders');
  const k3s = () => host.must(`cat ${UNIT}; ls /etc/rancher/k3s; systemctl show -p MainPID k3s`);
  const before = await k3s();

  const planned = await succeed(host, ['install', '--dry-run'], { env: { ...env, ...COMPONENTS_ON } });
  expect(planned.settings).toMatchObject({ clusterName: 'from-script', ingressSync: true, autoInstall: true });
  expect(planned.findings.map(({ id }) => id)).toEqual(expect.arrayContaining(['agent.adopt', 'auto-install']));
  await succeed(host, ['install', '--no-auto-install'], { env });
  await expectAdopted(old);
  expect(await k3s()).toBe(before);

  const { removes } = await succeed(host, ['uninstall', '--force', '--keep-data', '--uninstall-k3s'], { env });
  expect(removes.join()).toContain('resolv.conf.k3s');
  for (const path of [UNIT, '/etc/resolv.conf.k3s', '/var/lib/rancher'])
    expect(await host.exists(path), path).toBe(false);
  await succeed(host, ['install']);
  expect(await shop.read('orders')).toBe(bytes);
  expect(await theAgent('from-script')).toMatchObject(identityOf(old));
});

test.runIf(fullRun)("the script's k3s is removed with --keep-data by a Slipway that has never run there", async () => {
  await succeed(host, ['uninstall', '--force'], { env });
  await host.destroy();
  await startHost(lab, 'untouched');
  await applyFixture('script');
  const old = (await lab.pipeops.registrations()).at(-1);
  const shop = workspace(host, 'shop', { env: { KUBECONFIG: kubeconfig } });
  const bytes = await shop.fill('orders');
  await succeed(host, ['uninstall', '--force', '--keep-data', '--uninstall-k3s'], { env });
  for (const path of [UNIT, '/etc/resolv.conf.k3s', '/var/lib/rancher'])
    expect(await host.exists(path), path).toBe(false);
  await succeed(host, ['install', '--no-auto-install']);
  expect(await shop.read('orders')).toBe(bytes);
  expect((await lab.pipeops.registrations()).at(-1)).toMatchObject({
    ...identityOf(old),
    name: 'from-script',
    mode: 'resume',
  });
});
