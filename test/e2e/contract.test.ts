import { afterAll, beforeAll, describe, expect } from 'vitest';
import { parse } from 'yaml';
import { archiveOf } from '../lab/images/build.ts';
import { buildImage, fullRun, type Host, labUnavailable, useLab, waitFor } from '../lab/index.ts';
import { podWithClaim } from '../lab/workloads.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const user = 'dev';
const KUBECONFIG = '/home/dev/.kube/config';
const THEIR_KUBECONFIG = {
  apiVersion: 'v1',
  kind: 'Config',
  'current-context': 'prod',
  // The last three have the names that kind, k3d and minikube would write, and remove.
  ...Object.fromEntries(
    Object.entries({
      cluster: { server: 'https://prod.invalid' },
      user: { token: 'their-token' },
      context: { cluster: 'prod', user: 'prod' },
    }).map(([part, value]) => [
      `${part}s`,
      ['prod', 'kind-pipeops', 'k3d-pipeops', 'pipeops'].map((name) => ({ name, [part]: value })),
    ]),
  ),
};
/** No registry has it. */
const IMAGE = 'example.invalid/imported:1';

const inContainers = {
  docker: true,
  workers: 1,
  state: '/home/dev/.local/state/slipway',
  stop: 'docker stop -t 2 $(docker ps -q)',
};
const DISTRIBUTIONS = [
  { type: 'k3s', docker: false, workers: 0, state: '/var/lib/slipway', stop: 'sudo systemctl stop k3s' },
  { type: 'kind', ...inContainers },
  // With no worker to copy, the one that is added joins through the load balancer.
  ...(fullRun
    ? [
        { type: 'k3d', ...inContainers, workers: 0 },
        { type: 'minikube', ...inContainers },
      ]
    : []),
];

const VERSIONS = { KIND_K8S_VERSION: 'v1.34.3', K3D_K3S_VERSION: 'v1.34.3-k3s1', KUBERNETES_VERSION: 'v1.34.3' };

const lab = useLab();

describe.skipIf(labUnavailable()).each(DISTRIBUTIONS)('$type', ({ type, docker, workers, state, stop }) => {
  const key = type === 'k3s' ? type : `${type}-pipeops`;
  const context = `slipway-${key}`;
  // The lab's node image is kind's.
  const env = { ...VERSIONS, ...(type !== 'kind' && { SLIPWAY_NODE_IMAGE: undefined }) };
  let host: Host;

  const slipway = (...args: string[]) => succeed(host, args, { user, env });
  const kubectl = (args: string[], input?: string) => host.kubectl(['--context', context, ...args], { user, input });
  const nodes = async () => JSON.parse(await kubectl(['get', 'nodes', '-o', 'json'])).items;
  const isReady = ({ status }) => status.conditions.some(({ type, status }) => type === 'Ready' && status === 'True');
  const ownRegistrations = async () => (await lab.pipeops.connected()).filter(({ name }) => name === key);

  async function withoutOurEntry() {
    const config = parse(await host.read(KUBECONFIG));
    for (const part of ['clusters', 'users', 'contexts'])
      config[part] = config[part].filter(({ name }) => name !== context);
    return config;
  }

  beforeAll(async () => {
    const archive = await archiveOf(IMAGE, await buildImage({ name: 'imported', files: { '/proof': 'imported\n' } }));
    host = await lab.host(type, { docker, mounts: { '/opt/image.tar': archive } });
    await host.write(KUBECONFIG, JSON.stringify(THEIR_KUBECONFIG), { user, mode: 0o600 });
  });
  afterAll(() => host?.destroy());

  const test = useSteps();

  test.step('creates a cluster whose agent registers', async () => {
    const sizing = workers > 0 ? ['--workers', String(workers)] : [];
    const lean = ['--no-ingress', '--no-metrics-server'];
    const { agent, steps } = await slipway(
      'install',
      '--yes',
      '--cluster-type',
      type,
      '--cluster-name',
      key,
      ...sizing,
      ...lean,
    );

    expect(await ownRegistrations()).toMatchObject([{ cluster_id: agent.clusterId }]);
    if (type === 'kind') expect(changed({ steps })).toContain('agent.prefetch');
    expect((await nodes()).map(isReady)).toEqual(Array(1 + workers).fill(true));
    expect(await withoutOurEntry()).toEqual(THEIR_KUBECONFIG);
    if (docker) expect(await host.must("docker ps --format '{{.Ports}}'")).not.toMatch(/0\.0\.0\.0:|:::/);
  });

  test('the command in the summary makes plain kubectl work, with no warnings', async () => {
    const { kubectl } = await slipway('install');
    const path = type === 'k3s' ? '' : 'export PATH=/home/dev/.local/bin:"$PATH" && ';
    expect(kubectl.setUp).toBe(`${path}kubectl config use-context ${context}`);
    const before = await host.read(KUBECONFIG);
    const { stdout, stderr } = await host.run(`${kubectl.setUp}; kubectl get nodes`, { user });
    await host.write(KUBECONFIG, before, { user, mode: 0o600 });
    expect([stdout, stderr]).toEqual([expect.stringContaining(' Ready '), '']);
  });

  test('a rerun changes nothing and warns of nothing new', async () => {
    const before = await host.read(KUBECONFIG);
    const rerun = await slipway('install');
    expect(changed(rerun)).toEqual([]);
    expect(rerun.stderr).not.toMatch(/has no effect|not created by Slipway/);
    expect(await host.read(KUBECONFIG)).toBe(before);
  });

  const adds = type === 'k3d' || type === 'minikube';
  test.stepIf(adds && (fullRun || type === 'k3d'))('add-worker ends with one more Ready node', async () => {
    await slipway('add-worker');
    expect((await nodes()).map(isReady)).toEqual(Array(2 + workers).fill(true));
  });

  test.step('runs a pod from an imported image, with its volume on the host', async () => {
    expect(await slipway('image', 'import', '/opt/image.tar')).toMatchObject({ images: [IMAGE] });
    const workload = JSON.parse(
      podWithClaim('imported', { script: 'mkdir -p /data/private; cp /proof /data/private' }),
    );
    Object.assign(workload.items[1].spec.containers[0], { image: IMAGE, imagePullPolicy: 'Never' });
    await waitFor(() => kubectl(['apply', '-f', '-'], JSON.stringify(workload)));
    await kubectl(['wait', '--for=condition=Ready', '--timeout=240s', 'pod/imported']);
    expect(await host.must(`find ${state}/volumes/${key} -name proof -exec cat {} +`)).toBe('imported\n');
  });

  test('the everyday commands reach it, though the current context is another', async () => {
    const run = (args: string[]) => host.slipway(args, { user, env });
    expect.soft((await slipway('list')).clusters).toMatchObject([{ type, state: 'running' }]);
    const missing = await run(['kubectl', 'get', 'pod', 'imported', 'missing', '-o', 'name']);
    expect.soft([missing.code, missing.stdout], missing.stderr).toEqual([1, 'pod/imported\n']);
    await slipway('kubeconfig', '-o', 'copy');
    const fromCopy = ['--context', key, 'get', 'pod', 'imported', '-o', 'name'];
    expect.soft(await host.kubectl(fromCopy, { user, kubeconfig: '/home/dev/copy' })).toBe('pod/imported\n');
    const piped = await host.run(`${host.slipwayPath} image import - </opt/image.tar`, { user, env: lab.settings });
    expect.soft(piped.stdout, piped.stderr).toContain(IMAGE);
  });

  test.runIf(fullRun || type === 'k3s')('it stops, and starts as it was', async () => {
    await slipway('stop');
    expect.soft((await host.run(['pgrep', '-l', 'kube-apiserver|httpd'])).stdout).toBe('');
    expect.soft(changed(await slipway('stop'))).toEqual([]);
    expect.soft((await slipwayJson(host, ['status'], { user, env })).error.fix).toContain('slipway start');
    expect.soft((await slipway('start')).findings).toEqual([]);
    await slipway('status');
    expect.soft(await ownRegistrations()).toHaveLength(1);
    expect.soft(changed(await slipway('start'))).toEqual([]);
    expect.soft(await kubectl(['get', 'pvc', 'imported', '-o', 'jsonpath={.status.phase}'])).toBe('Bound');
  });

  test('install starts it after a stop, as the same cluster', async () => {
    const uid = () => kubectl(['get', 'namespace', 'kube-system', '-o', 'jsonpath={.metadata.uid}']);
    const before = await uid();
    await host.must(stop, { user });
    // Another container takes the server's address, which is all that the added worker remembers of it.
    const other = '--name other --network k3d-pipeops --entrypoint sleep rancher/k3s:v1.34.3-k3s1 86400';
    if (type === 'k3d') await host.must(`docker run --detach ${other}`);
    expect(changed(await slipway('install'))).toContain('cluster.start');
    if (type === 'k3d') {
      await host.must('docker rm --force other');
      await waitFor(async () => (await nodes()).every((node) => isReady(node) && !node.spec.unschedulable));
    }
    expect(await uid()).toBe(before);
    await waitFor(async () => (await ownRegistrations()).length > 0, { what: 'the agent to connect again' });
    expect(await withoutOurEntry()).toEqual(THEIR_KUBECONFIG);
  });

  test.skipIf(adds)('add-worker says what to do instead', async () => {
    const { code, stdout } = await host.slipway(['add-worker', '--json'], { user, env });
    expect(code).toBe(1);
    expect(JSON.parse(stdout).error.fix).toContain(type === 'k3s' ? 'cluster-info' : '--workers');
  });

  test.runIf(docker && fullRun)(
    'remove-node deletes a worker with its container, and never the control plane',
    async () => {
      const isServer = ({ metadata }) => 'node-role.kubernetes.io/control-plane' in metadata.labels;
      const before = await nodes();
      const [server, worker] = [before.find(isServer), before.findLast((node) => !isServer(node))].map(
        ({ metadata }) => metadata.name,
      );
      expect((await host.slipway(['remove-node', server, '--yes'], { user, env })).stderr).toContain(
        'node-is-last-server',
      );
      await slipway('remove-node', worker, '--yes');
      expect(await nodes()).toHaveLength(before.length - 1);
      expect((await host.must("docker ps --all --format '{{.Names}}'")).split('\n')).not.toContain(worker);
    },
  );

  test('uninstall leaves nothing', async () => {
    await slipway('uninstall', '--force', '--uninstall-cluster');
    expect(parse(await host.read(KUBECONFIG))).toEqual(THEIR_KUBECONFIG);
    expect(await host.must(`[ ! -e ${state} ] || find ${state} -path '*/${key}*'`)).toBe('');
    expect(await host.must("find /usr/local /home/dev -path '*/bin/kubectl'")).toBe('');
    expect((await host.run(['pgrep', '-l', 'kube-apiserver|kubelet'])).stdout).toBe('');
    if (docker) {
      // kind shares its network among all its clusters, and never removes it.
      const networks = "docker network ls --filter type=custom --format '{{.Name}}' | sed '/^kind$/d'";
      expect(await host.must(`docker ps -aq; docker volume ls -q; ${networks}`)).toBe('');
    } else {
      expect(await host.exists('/var/lib/rancher/k3s')).toBe(false);
    }
  });
});
