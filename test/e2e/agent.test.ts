// The agent on a cluster that Slipway did not make, from a machine with neither root nor kubectl.
import { describe, expect } from 'vitest';
import { type Cluster, type Host, useLab, waitFor } from '../lab/index.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

let cluster: Cluster;
let laptop: Host;
const lab = useLab(async (lab) => {
  [cluster, laptop] = await Promise.all([lab.cluster(), lab.host('laptop')]);
  await laptop.write('/home/guest/.kube/config', cluster.kubeconfigText, { user: 'guest', mode: 0o600 });
});

const as = (env = {}) => ({ user: 'guest', env: { CLUSTER_TYPE: 'existing', INSTALL_MONITORING: undefined, ...env } });
const install = (args: string[] = [], env = {}) => slipwayJson(laptop, ['install', ...args], as(env));
const inNamespace = (args: string[]) => cluster.kubectl(['-n', 'pipeops-system', ...args]);
const get = async (what: string) => JSON.parse(await inNamespace(['get', what, '-o', 'json']));
const connected = async () => (await lab.pipeops.connected()).at(-1);
const storedToken = async () => atob((await get('secret/pipeops-agent-config')).data.PIPEOPS_TOKEN);
const KINDS = 'deployments,pods,secrets,configmaps,serviceaccounts';
const versions = () =>
  cluster.kubectl([
    'get',
    `${KINDS},clusterroles,clusterrolebindings,namespaces`,
    '-A',
    '-o',
    'jsonpath={.items[*].metadata.resourceVersion}',
  ]);
const LEASE = ['-n', 'kube-system', 'get', 'lease', 'slipway', '--ignore-not-found', '-o', 'name'];

const test = useSteps();

describe('before an install', () => {
  test('a dry run shows the plan, and writes nothing on the laptop or in the cluster', async () => {
    const result = await install(['--dry-run']);
    expect(result).toMatchObject({ code: 0, ok: true, settings: { clusterType: 'existing' } });
    expect(result.steps).toContainEqual(expect.objectContaining({ id: 'agent.deploy', outcome: 'planned' }));
    expect(await cluster.kubectl(['get', 'namespaces,configmaps', '-A', '-o', 'name'])).not.toMatch(/pipeops|slipway/);
    expect(await laptop.exists('/home/guest/.local')).toBe(false);
  });

  test('auto does not use the current context, and says how to choose it', async () => {
    const result = await install([], { CLUSTER_TYPE: undefined });
    expect(result.code).toBe(1);
    expect(result.stderr).toContain('--cluster-type existing');
    expect(await cluster.kubectl(['get', 'namespaces', '-o', 'name'])).not.toContain('pipeops');
  });

  test('with no token and no terminal, it fails with token-missing', async () => {
    expect(await install([], { PIPEOPS_TOKEN: undefined })).toMatchObject({
      code: 64,
      error: { code: 'token-missing' },
    });
  });
});

describe('each failure has its own message', () => {
  test.step('a refused token, whose pod is not Ready', async () => {
    const result = await install(['--cluster-name', 'a "b": #c $(d)'], { PIPEOPS_TOKEN: 'a-token-nobody-issued' });
    expect(result).toMatchObject({ code: 1, ok: false, error: { code: 'agent-token-refused' } });
    await waitFor(async () =>
      /Readiness probe failed: The agent is not registered/.test(await inNamespace(['get', 'events'])),
    );
    expect((await get('deployment/pipeops-agent')).status.readyReplicas).toBeUndefined();
    expect(await lab.pipeops.connected()).toEqual([]);
  });

  test.step('a rerun on a terminal asks for the token again, and reports a refusal even at log level error', async () => {
    const running = laptop.spawnSlipway(['install', '--log-level', 'error'], {
      ...as({ PIPEOPS_TOKEN: undefined }),
      tty: true,
    });
    await running.waitForText('PipeOps token');
    running.type('mistyped-again\r');
    expect((await running.done).code).toBe(1);
    expect(running.text.slice(-1000)).toContain('PipeOps refused the token');
    expect(await storedToken()).toBe('mistyped-again');
  });

  test.step('an API that cannot be reached', async () => {
    const result = await install(['--api-url', 'https://nowhere.lab.test']);
    expect(result).toMatchObject({ code: 1, error: { code: 'agent-api-unreachable' } });
  });

  test.step('an image that cannot be pulled', async () => {
    const result = await install(['--agent-image', 'ghcr.io/pipeopshq/pipeops-k8-agent:no-such-tag']);
    expect(result).toMatchObject({ code: 1, error: { code: 'image-pull-failed' } });
    expect(result.error.message).toContain('no-such-tag');
    expect(result.error.fix).toContain('latest, main or main-SHA7');
  });

  test.step('a pod that cannot be scheduled', async () => {
    await cluster.kubectl(['cordon', 'cluster']);
    const result = await install(['--unset', 'agent-image']);
    await cluster.kubectl(['uncordon', 'cluster']);
    expect(result).toMatchObject({ code: 1, error: { code: 'pod-unschedulable' } });
    expect(result.error.evidence).toContain('unschedulable');
  });

  test.step('a refusal after the handshake', async () => {
    await lab.pipeops.setMode('refuse-after-handshake');
    const result = await install(['--log-level', 'debug']);
    await lab.pipeops.setMode('normal');
    expect(result).toMatchObject({ code: 1, error: { code: 'agent-registration-refused' } });
  });
});

describe('with a valid token', () => {
  let first: { cluster_id: string; agent_id: string };

  test.step('a rerun with the same settings recovers, and remembers the name as it was typed', async () => {
    const result = await install();
    expect(result.code, result.stderr).toBe(0);
    first = await connected();
    expect(first).toMatchObject({ name: 'a "b": #c $(d)', cluster_id: result.agent.clusterId });
  });

  test('the token is in one Secret and nowhere else, and the pod is hardened', async () => {
    const token = lab.settings.PIPEOPS_TOKEN;
    expect(await storedToken()).toBe(token);
    expect(await cluster.kubectl(['get', 'configmaps,deployments,pods,leases', '-A', '-o', 'yaml'])).not.toContain(
      token,
    );
    expect((await laptop.run(['grep', '-r', token, '/home/guest/.local'])).code).toBe(1);
    expect((await get('configmap/pipeops-agent-config')).data['config.yaml']).toContain('enable_ingress_sync: false');
    const label = [
      'label',
      '--dry-run=server',
      'namespace/pipeops-system',
      'pod-security.kubernetes.io/enforce=restricted',
    ];
    expect(await cluster.kubectl([...label, '--warnings-as-errors'])).toContain('labeled');
    const [pod] = JSON.parse(await inNamespace(['get', 'pods', '-l', 'app=pipeops-agent', '-o', 'json'])).items;
    expect(pod.spec.containers[0].securityContext).toMatchObject({ readOnlyRootFilesystem: true });
    expect(await cluster.kubectl(['-n', 'kube-system', 'get', 'configmaps', '-o', 'yaml'])).not.toContain(
      'pipeops.internal',
    );
  });

  test('a rerun with nothing changed, and no settings at all, writes nothing and restarts nothing', async () => {
    await inNamespace(['rollout', 'status', 'deployment/pipeops-agent']);
    const files = () => laptop.must("find /home/guest -type f ! -path '*/locks/*' -printf '%p %T@\\n' | sort");
    const before = await Promise.all([versions(), files()]);
    const result = await laptop.run([laptop.slipwayPath, '--json'], { user: 'guest' });
    expect(result.code, result.stderr).toBe(0);
    expect(changed(JSON.parse(result.stdout))).toEqual([]);
    expect(await Promise.all([versions(), files()])).toEqual(before);
  });

  test.step('a changed token rolls the pod, and is verified on the new one', async () => {
    const old = await connected();
    await lab.pipeops.setTokens([lab.settings.PIPEOPS_TOKEN, 'the-second-good-token']);
    await laptop.write('/home/guest/token', '\uFEFF"the-second-good-token"\r\n', { user: 'guest' });
    await succeed(laptop, ['install', '--token-file', 'token'], as());
    const now = await connected();
    expect(now).toMatchObject({ token: 'the-second-good-token', cluster_id: first.cluster_id });
    expect(now.hostname).not.toBe(old.hostname);
  });

  test('when a changed token is refused, the previous token is restored', async () => {
    const result = await install([], { PIPEOPS_TOKEN: 'a-token-nobody-issued' });
    expect(result).toMatchObject({ code: 1, error: { code: 'agent-token-refused' } });
    expect(result.error.message).toContain('were restored, and the agent has registered again');
    expect(await storedToken()).toBe('the-second-good-token');
    expect(await connected()).toMatchObject({ token: 'the-second-good-token' });
    expect(await inNamespace(['get', 'secrets', '-o', 'name'])).not.toContain('previous');
  });

  test('a second run is refused, also from another machine; Ctrl-C stops the first, and the token is not lost', async () => {
    await cluster.kubectl(['taint', 'node', 'cluster', 'node.cloudprovider.kubernetes.io/uninitialized=1:NoSchedule']);
    const running = laptop.spawnSlipway(['install'], as({ PIPEOPS_TOKEN: 'a-token-nobody-issued' }));
    await running.waitForText('Wait for the agent to register');
    const named = expect.stringContaining(`slipway install, process ${await running.pid()} on laptop`);
    expect(await install()).toMatchObject({ code: 1, error: { code: 'already-running', message: named } });
    const elsewhere = ['install', '--kubeconfig', cluster.kubeconfig, '--log-level', 'warn'];
    expect((await slipwayJson(cluster.host, elsewhere)).error).toMatchObject({
      code: 'already-running',
      message: named,
    });

    await running.signal('SIGINT');
    expect(await running.done).toMatchObject({ code: 130, stderr: expect.stringContaining('Run the same command') });
    expect(await cluster.kubectl(LEASE)).toBe('');

    // A run whose Lease is taken stops too, and leaves it to its new holder.
    const displaced = laptop.spawnSlipway(['install'], as({ PIPEOPS_TOKEN: 'a-token-nobody-issued' }));
    await displaced.waitForText('started Wait for the agent to register');
    await waitFor(() => cluster.kubectl(LEASE));
    const lease = ['-n', 'kube-system', 'lease/slipway'];
    await cluster.kubectl(['patch', ...lease, '--type=merge', '-p', '{"spec":{"holderIdentity":"elsewhere/1"}}']);
    expect(await displaced.done).toMatchObject({ code: 1, stderr: expect.stringContaining('lost its lock') });
    expect(await cluster.kubectl(['delete', ...lease])).toContain('deleted');

    await cluster.kubectl(['taint', 'node', 'cluster', 'node.cloudprovider.kubernetes.io/uninitialized-']);
    expect((await install([], { PIPEOPS_TOKEN: 'a-token-nobody-issued' })).error.message).toContain('were restored');
    expect(await storedToken()).toBe('the-second-good-token');
  });

  test('if the nodes cannot pull BusyBox, the agent runs without its supervisor, with a warning', async () => {
    const noToken = as({ PIPEOPS_TOKEN: undefined });
    const { stderr } = await succeed(laptop, ['install', '--busybox-image', 'example.com/no/busybox:1'], noToken);
    expect(stderr).toContain('The agent has no supervisor');
    expect(await connected()).toMatchObject({ cluster_id: first.cluster_id });
    const { findings } = await succeed(laptop, ['status'], noToken);
    expect(findings.filter(({ level }) => level === 'warn').map(({ id }) => id)).toEqual(['agent.supervisor']);
    await succeed(laptop, ['install', '--unset', 'busybox-image'], noToken);
  });

  test("ingress sync follows the vendor's edit of the ConfigMap, and status reports the routing", async () => {
    const routing = async () =>
      (await succeed(laptop, ['status'], as())).findings.find(({ id }) => id === 'routing').message;
    expect(await routing()).toMatch(/apps get no PipeOps address.*--ingress-sync/);
    const config = (await get('configmap/pipeops-agent-config')).data['config.yaml'].replace(
      'sync: false',
      'sync: true',
    );
    await inNamespace([
      'patch',
      'configmap/pipeops-agent-config',
      '-p',
      JSON.stringify({ data: { 'config.yaml': config } }),
    ]);
    const balance = async (namespace: string, name: string) => {
      await cluster.kubectl(['-n', namespace, 'create', 'service', 'loadbalancer', name, '--tcp=80']);
      const status = JSON.stringify({ status: { loadBalancer: { ingress: [{ hostname: 'lb.example.com' }] } } });
      await cluster.kubectl(['-n', namespace, 'patch', 'service', name, '--subresource=status', '-p', status]);
    };
    await balance('default', 'shop');
    expect(await routing()).toContain('private (tunnel)');
    await balance('kube-system', 'traefik');
    expect(await routing()).toContain('still set to use its tunnel');
    await succeed(laptop, ['install'], as({ PIPEOPS_TOKEN: undefined }));
    expect(await routing()).toContain('public (direct)');
    expect((await get('configmap/pipeops-agent-config')).data['config.yaml']).toContain('force_tunnel_mode: false');
    const { env } = (await get('deployment/pipeops-agent')).spec.template.spec.containers[0];
    expect(env).toContainEqual({ name: 'SSL_CERT_DIR', value: '/etc/pipeops' });
    expect(env.map(({ name }) => name)).not.toContain('ENABLE_INGRESS_SYNC');
  });

  test('a rerun restores a Deployment that was scaled down by hand', async () => {
    await inNamespace(['scale', 'deployment/pipeops-agent', '--replicas=0']);
    await waitFor(async () => !(await connected()));
    expect(changed(await install([], { PIPEOPS_TOKEN: undefined }))).toContain('agent.deploy');
    expect(await connected()).toBeDefined();
  });

  test("a damaged receipt in the cluster is reported, and the agent's own settings are used instead", async () => {
    const where = ['-n', 'kube-system', 'configmap/slipway-receipt'];
    const { data } = JSON.parse(await cluster.kubectl(['get', ...where, '-o', 'json']));
    await cluster.kubectl(['patch', ...where, '-p', JSON.stringify({ data: { 'receipt.json': '{"format": 1' } })]);
    const { findings, settings } = await install(['--dry-run']);
    await cluster.kubectl(['patch', ...where, '-p', JSON.stringify({ data })]);
    expect(findings).toContainEqual(expect.objectContaining({ id: 'receipt.damaged', level: 'warn' }));
    expect(settings.clusterName).toBe('a "b": #c $(d)');
  });

  test('with no terminal, uninstall needs --force or --yes', async () => {
    const result = await slipwayJson(laptop, ['uninstall'], as());
    expect(result).toMatchObject({ code: 1, error: { code: 'not-confirmed' } });
    expect(await connected()).toBeDefined();
  });

  test.step('--keep-data removes the token and keeps the identity, which the next install reuses', async () => {
    await succeed(laptop, ['uninstall', '-f', '-d'], as());
    expect((await inNamespace(['get', KINDS, '-o', 'name'])).split('\n').filter(Boolean).sort()).toEqual([
      'configmap/kube-root-ca.crt',
      'configmap/pipeops-agent-state',
      'serviceaccount/default',
    ]);
    expect((await succeed(laptop, ['data', 'list'], as())).kept).toMatchObject([{ clusterId: first.cluster_id }]);
    await succeed(laptop, ['install'], as());
    expect(await connected()).toMatchObject({
      cluster_id: first.cluster_id,
      agent_id: first.agent_id,
      name: 'a "b": #c $(d)',
    });
  });

  test.step('--fresh starts with a new identity, and --no-verify does not report a registration', async () => {
    await succeed(laptop, ['uninstall'], as({ FORCE: 'True', KEEP_DATA: 'yes' }));
    const { stdout } = await laptop.slipway(['install', '--fresh', '--no-verify'], as());
    expect(stdout).toContain('deployed, not registered');
    expect((await waitFor(connected)).cluster_id).not.toBe(first.cluster_id);
  });

  test.step("uninstall keeps a namespace with someone else's objects, and a cluster that Slipway did not create", async () => {
    await inNamespace(['create', 'service', 'clusterip', 'theirs', '--tcp=80']);
    const { keeps } = await succeed(laptop, ['uninstall', '--force', '--uninstall-k3s'], as());
    expect(keeps.join('\n')).toMatch(/namespace pipeops-system, which also contains .*Service pipeops-system\/theirs/);
    expect(keeps.join('\n')).toContain('which Slipway did not create');
    expect(await inNamespace(['get', 'deployments,secrets,services', '-o', 'name'])).toBe('service/theirs\n');
  });

  test('an uninstall from another machine with the kubeconfig removes the rest', async () => {
    await inNamespace(['delete', 'service/theirs', 'configmap/pipeops-agent-state-set-aside']);
    await succeed(cluster.host, ['uninstall', '--force', '--kubeconfig', cluster.kubeconfig]);
    const everything = ['get', 'namespaces,configmaps,clusterroles,clusterrolebindings,leases', '-A', '-o', 'name'];
    expect(await cluster.kubectl(everything)).not.toMatch(/pipeops|slipway/);
    expect((await laptop.slipway(['uninstall'], as())).stdout).toContain('Nothing to remove');
  });
});
