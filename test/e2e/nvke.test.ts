import { describe, expect } from 'vitest';
import { CHECKOUT, setUpBootstrapHost, unpackImage } from '../lab/apps/nvke/site.ts';
import { type Cluster, fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

let cluster: Cluster;
let worker: Host;
/** The host of the bootstrap, which is no node. */
let host: Host;
const KUBECONFIG = '/srv/site.kubeconfig';
const CLUSTER = ['--kubeconfig', KUBECONFIG];
const NICO = { endpoint: 'https://nico.example.com', orgID: 'org-1', apiName: 'forge' };

const lab = useLab(async (lab) => {
  [cluster, host] = await Promise.all([lab.cluster('site', { workers: 1 }), lab.host('bootstrap')]);
  worker = (await lab.hosts()).find(({ name }) => name === 'site-worker');
  await setUpBootstrapHost(host);
  await host.write(KUBECONFIG, cluster.kubeconfigText);
  await host.write('/srv/sitespec.yaml', `clusterName: site-1\nvip: ${cluster.host.address}\n`);
  await host.write('/srv/stack.json', `\ufeff${JSON.stringify({ nico: NICO, mirror: 'mirror.example.com/a' })}\r\n`);
  const key = await host.must('ssh-keygen -q -t ed25519 -N "" -f /srv/key; cat /srv/key.pub');
  for (const node of [cluster.host, worker]) await node.write('/home/dev/.ssh/authorized_keys', key, { user: 'dev' });
  // Only the vendor's real scripts use it.
  await host.must('command -v python3 || ln -s /bin/false /usr/local/bin/python3');
});

const kubectl = (...args: string[]) => cluster.kubectl(args);
const imagesOn = (node: Host, namespace = 'k8s.io') => node.must(`k3s ctr -n ${namespace} images ls -q`);

const test = useSteps(() => host.must(': >/srv/nvke/calls; : >/srv/nvke/fault'));

describe('image stage', () => {
  const NAMES = ['nvke.local/one:1', 'nvke.local/two:1'];
  const STAGE = ['image', 'stage', '/srv/images.tar', ...CLUSTER, '--ssh-user', 'dev', '--ssh-key', '/srv/key'];
  const save = async (build: string) => {
    for (const name of ['one', 'two'])
      await unpackImage(host, `${name}-${build}`, `/srv/nvke/images/nvke.local_${name}_1`);
    await host.must(['nerdctl', 'save', '--platform', 'linux/amd64', '-o', '/srv/images.tar', ...NAMES]);
  };

  test.step('puts images in the containerd of two nodes over SSH, where pods start from them with no registry', async () => {
    await save('a');
    await succeed(host, [...STAGE, '--dry-run']);
    expect((await slipwayJson(host, STAGE)).error.code).toBe('ssh-host-key-unknown');
    expect(await imagesOn(worker)).not.toContain('nvke.local');

    const staged = await succeed(host, [...STAGE, '--accept-new-host-keys']);
    expect(staged.nodes.sort()).toEqual([cluster.host.address, worker.address].sort());
    expect(await imagesOn(worker, 'default')).toBe('');
    for (const [index, nodeName] of ['site', 'site-worker'].entries()) {
      const overrides = `--overrides=${JSON.stringify({ spec: { nodeName } })}`;
      const options = ['--restart=Never', '--image-pull-policy=Never', overrides];
      await kubectl('run', nodeName, `--image=${NAMES[index]}`, ...options, '--', 'cat', '/name');
    }
    await kubectl('wait', 'pods', '--all', '--for=jsonpath={.status.phase}=Succeeded', '--timeout=300s');
    expect([await kubectl('logs', 'site'), await kubectl('logs', 'site-worker')]).toEqual(['one-a', 'two-a']);
    expect(JSON.stringify(await lab.registry.requests())).not.toMatch(/\/(one|two)\//);
    expect(changed(await succeed(host, STAGE))).toEqual([]);
  });

  test('replaces another build of the same tag with a warning, and continues after a node fails', async () => {
    await save('b');
    const nodes = ['--node', `dev@${worker.address}:22,guest@${cluster.host.address}`];
    const result = await slipwayJson(host, [...STAGE, ...nodes]);
    expect(result.error.code).toBe('ssh-login-refused');
    expect(changed(result)).toEqual([`image.stage.dev@${worker.address}:22`]);
    expect(result.stderr).toContain('new tag');
  });

  test('refuses an image of another architecture', async () => {
    await host.must(`cd /srv/nvke/images; sed -i s/amd64/arm64/ nvke.local_one_1/[0-9a-f]*.json
      nerdctl save --platform linux/amd64 -o /srv/images.tar ${NAMES[0]}`);
    expect((await slipwayJson(host, STAGE)).error.code).toBe('image-wrong-architecture');
  });
});

describe('app install nvke', () => {
  const PASSWORD = 'the-first-password';
  const env = {
    NVKECTL_NICO_TOKEN: 'nico-token',
    NVKECTL_NODE_PASSWORD: 'node-secret',
    NVKECTL_DATABASE_PASSWORD: PASSWORD,
  };
  const set = (...inputs: string[]) => inputs.flatMap((input) => ['--set', input]);
  const INSTALL = ['app', 'install', 'nvke', ...CLUSTER];
  const UNINSTALL = ['app', 'uninstall', 'nvke', ...CLUSTER, '--force'];
  const FIRST = [
    ...INSTALL,
    ...set(`checkout=${CHECKOUT}`, 'sitespec=/srv/sitespec.yaml', 'stack-config=/srv/stack.json'),
    ...set('admit=10.77.0.0/16, 192.168.4.0/24', 'admit=100.64.0.0/16', 'ssh-user=dev', 'ssh-key=/srv/key'),
  ];
  const calls = async () => (await host.read('/srv/nvke/calls')).split('\n').filter(Boolean);
  const failedChecks = ({ findings }) => findings.filter(({ level }) => level === 'fail').map(({ id }) => id);
  const setting = (key: string) =>
    kubectl('-n', 'nvke-controller', 'get', 'cm', 'settings', '-o', `jsonpath={.data.${key}}`);
  const withValues = async (item: string, text: string, ...more: string[]) => {
    await host.write('/srv/fault.yaml', text);
    return slipwayJson(host, [
      ...INSTALL,
      ...set(`values-for=${item}=/srv/fault.yaml`, 'values-for=controller=none'),
      ...more,
    ]);
  };

  test.step('reports every problem of a cluster, and changes nothing', async () => {
    const mark = 'storageclass.kubernetes.io/is-default-class';
    await kubectl('taint', 'node', 'site', 'node-role.kubernetes.io/control-plane:NoSchedule');
    await kubectl('annotate', 'storageclass', '--all', '--overwrite', `${mark}=false`);
    await kubectl('create', 'namespace', 'capi-system');
    await kubectl(
      '-n',
      'capi-system',
      'create',
      'deployment',
      'capi-controller-manager',
      '--image=capi:v1.9.0',
      '--replicas=0',
    );
    await worker.stop();
    await kubectl('label', 'node', 'site-worker', '--overwrite', 'kubernetes.io/arch=arm64');
    await host.write('/srv/other.yaml', 'clusterName: other\nvip: 192.0.2.1\n');

    const result = await slipwayJson(host, [...FIRST, ...set('sitespec=/srv/other.yaml')], { env });
    const ids = ['node-count', 'architecture', 'taint', 'management-cluster', 'storage', 'cluster-api'];
    expect(failedChecks(result)).toEqual(ids.map((id) => `nvke.${id}`));
    expect(result.steps).toEqual([]);

    await kubectl('taint', 'node', 'site', 'node-role.kubernetes.io/control-plane:NoSchedule-');
    await kubectl('annotate', 'storageclass', '--all', '--overwrite', `${mark}=true`);
    await kubectl('-n', 'capi-system', 'delete', 'deployment', '--all');
    await kubectl('delete', 'node', 'site-worker');
  });

  test("a dry run runs none of the vendor's tools, and a FAIL of its site check stops the install", async () => {
    const { steps } = await succeed(host, [...FIRST, '--dry-run'], { env });
    expect(steps.filter(({ outcome }) => outcome !== 'planned')).toEqual([]);
    expect(await calls()).toEqual([]);
    expect((await slipwayJson(host, ['app', 'render', 'nvke'])).error.code).toBe('app-not-renderable');

    await host.write('/srv/nvke/fault', 'site');
    const result = await slipwayJson(host, FIRST, { env });
    expect(result.findings).toContainEqual(
      expect.objectContaining({ level: 'fail', message: expect.stringMatching(/^release: /) }),
    );
    expect(await calls()).toEqual(['check']);
  });

  test("with --online, a dry run lists the deploy script's commands", async () => {
    const { findings } = await succeed(host, [...FIRST, '--dry-run', '--online'], { env });
    expect(await calls()).toEqual(['check', 'deploy --dry-run']);
    expect(findings.filter(({ id }) => id === 'nvke.deploy-command').map(({ message }) => message)).toContain(
      'helm upgrade --install controller --labels=slipway/scope=cluster',
    );
  });

  test.step("stages the images, and explains clusterctl's failures", async () => {
    await host.write('/srv/nvke/fault', 'rate-limit');
    expect((await slipwayJson(host, FIRST, { env })).error).toMatchObject({
      code: 'nvke-github-rate-limit',
      fix: expect.stringContaining('GITHUB_TOKEN'),
    });
    expect(await calls()).toEqual(['check', 'nerdctl tag', 'nerdctl build', 'nerdctl save', 'clusterctl']);
    expect(await imagesOn(cluster.host)).toMatch(
      /nvke.local\/controller-profiles:site\nnvke.local\/nke-controller:site/,
    );

    await host.write('/srv/nvke/fault', 'cert-manager');
    expect((await slipwayJson(host, INSTALL)).error.code).toBe('nvke-cert-manager-stuck');
  });

  test.step("continues after those failures in the vendor's order, and the policy's `from` is unchanged", async () => {
    await host.write('/srv/nvke/fault', 'rate-limit');
    await host.write('/srv/auth.yaml', 'auth: oidc\n');
    const result = await succeed(host, [...INSTALL, ...set('values-for=controller=/srv/auth.yaml')], {
      env: { GITHUB_TOKEN: 'a-github-token' },
    });
    const registration = `set-site site-1 http://${cluster.host.address}:30080 ${KUBECONFIG}`;
    expect(await calls()).toEqual(['check', 'clusterctl', 'deploy', 'patch', registration]);
    expect(result.apps[0].verified).toBe(true);
    expect([await setting('auth'), await setting('mirror')]).toEqual(['oidc', 'mirror.example.com/a']);

    const policy = JSON.parse(
      await kubectl('-n', 'nvke-controller', 'get', 'netpol', 'nvke-api-clients', '-o', 'json'),
    );
    const from = ['10.77.0.0/16', '192.168.4.0/24', '100.64.0.0/16'].map((cidr) => ({ ipBlock: { cidr } }));
    expect(policy.spec.ingress).toEqual([{ from, ports: [{ port: 8080, protocol: 'TCP' }] }]);
    const visible = [
      JSON.stringify(result),
      await kubectl('get', 'cm', '-A', '-o', 'yaml'),
      await host.must('cat /var/lib/slipway/logs/*'),
    ];
    for (const secret of Object.values(env)) expect(visible.join()).not.toContain(secret);
  });

  test('a rerun changes nothing', async () => {
    expect(changed(await succeed(host, INSTALL))).toEqual([]);
    expect(await calls()).toEqual(['check']);
  });

  test('a changed database password, or a values file left out, is caught before anything runs', async () => {
    const result = await slipwayJson(host, INSTALL, { env: { NVKECTL_DATABASE_PASSWORD: 'another-password' } });
    expect(failedChecks(result)).toEqual(['nvke.database-password']);
    const { code, error } = await slipwayJson(host, [...INSTALL, ...set('values-for=temporal=/srv/auth.yaml')]);
    expect([code, error.fix]).toEqual([64, expect.stringContaining('values-for=controller=none')]);
    expect(await calls()).toEqual([]);
  });

  test.step('a changed stack config deploys again, with a values file that was deleted, and a lost patch is restored', async () => {
    await host.must('rm /srv/auth.yaml');
    await host.write('/srv/stack.json', JSON.stringify({ nico: NICO }));
    await kubectl(
      '-n',
      'capi-system',
      'patch',
      'deployment',
      'capi-controller-manager',
      '-p',
      '{"spec":{"template":{"spec":{"volumes":null}}}}',
    );
    await succeed(host, INSTALL);
    expect(await calls()).toEqual(['check', 'deploy', 'patch']);
    expect([await setting('auth'), await setting('mirror')]).toEqual(['oidc', '']);
  });

  test.step('an unreachable API gives an error that lists the admitted networks', async () => {
    const { error } = await slipwayJson(host, [...INSTALL, ...set(`address=${host.address}`), '--timeout', '20s']);
    expect(error).toMatchObject({ code: 'nvke-api-unreachable', fix: expect.stringContaining('100.64.0.0/16') });
  });

  test.step("a release without the nodes' architecture is explained", async () => {
    await host.write('/srv/release.json', '{"platform": "linux/arm64"}');
    const { error, steps } = await slipwayJson(host, [...INSTALL, ...set('release=/srv/release.json', 'address=')]);
    expect(error.code).toBe('nvke-release-refused');
    expect(steps.map(({ id }) => id)).not.toContain('app.nvke.images');
  });

  test.stepIf(fullRun)('a release replaces staged images', async () => {
    const image = 'docker.io/library/busybox:1.37';
    await host.write(
      '/srv/release.json',
      JSON.stringify({ platform: 'linux/amd64', images: { controller: image, profiles: image } }),
    );
    await succeed(host, INSTALL);
    expect(await kubectl('-n', 'nvke-controller', 'get', 'deployments', '-o', 'wide')).toContain(image);
  });

  test.stepIf(fullRun)('an image that is missing on a node is reported without waiting for Helm', async () => {
    const images = { controller: 'nvke.local/nke-controller:2' };
    await host.write('/srv/stack.json', JSON.stringify({ nico: NICO, images }));
    // The list of nodes names a machine with a containerd, which is not the cluster's node.
    await host.must(`install -D /srv/key.pub ~dev/.ssh/authorized_keys; systemd-run /usr/bin/containerd`);
    await waitFor(() => host.must('ctr version'));
    const { error } = await slipwayJson(host, [
      ...INSTALL,
      ...set('release=', `nodes=${host.address}`),
      '--accept-new-host-keys',
    ]);
    expect(error).toMatchObject({ code: 'nvke-image-not-staged', message: expect.stringContaining(images.controller) });
    await host.write('/srv/stack.json', JSON.stringify({ nico: NICO }));
  });

  test.stepIf(fullRun)("SPIRE's checksum mismatch is explained", async () => {
    expect((await withValues('spire', 'foreignAttestor: true', ...set('nodes='))).error.code).toBe('nvke-architecture');
    // Helm never removes what only a failed revision had.
    await kubectl('-n', 'spire-server', 'delete', 'deployment', 'spire-server');
  });

  test.step('a wrong password that bypasses the check is found in the log of the schema job', async () => {
    const args = [...INSTALL, ...set('release=', 'values-for=spire=none', 'values-for=controller=none')];
    const { error } = await slipwayJson(host, [...args, '--skip-check', 'nvke.database-password'], {
      env: { NVKECTL_DATABASE_PASSWORD: 'another-password' },
    });
    expect(error).toMatchObject({
      code: 'nvke-database-password',
      evidence: expect.stringContaining('authentication'),
    });
  });

  test.step('uninstall is refused while workload clusters exist, and keeps the database and Cluster API', async () => {
    const tenant = JSON.stringify({
      apiVersion: 'cluster.x-k8s.io/v1beta2',
      kind: 'Cluster',
      metadata: { name: 'tenant' },
    });
    await cluster.kubectl(['create', '-f', '-'], { input: tenant });
    expect(failedChecks(await slipwayJson(host, UNINSTALL))).toEqual(['nvke.workload-clusters']);

    const { kept } = await succeed(host, [...UNINSTALL, '--skip-check', 'nvke.workload-clusters']);
    expect(kept).toEqual(['PersistentVolumeClaim postgres/data-postgres-0']);
    const left = await kubectl('get', 'deploy,sts,netpol,pvc,csidrivers,clusters,secrets', '-A', '-o', 'name');
    for (const name of ['capi-controller-manager', 'data-postgres-0', 'csi.spiffe.io', 'tenant', 'nvke-database']) {
      expect(left).toContain(`/${name}\n`);
    }
    expect(left).not.toMatch(/nvke-controller|nvke-api-clients|statefulset/);
  });

  test.stepIf(fullRun)('the next install reuses the kept database, and only a purge deletes it', async () => {
    await succeed(host, [...INSTALL, '--skip-check', 'nvke.database-password'], { env });
    expect(await kubectl('-n', 'postgres', 'exec', 'postgres-0', '--', 'cat', '/data/password')).toBe(PASSWORD);
    await succeed(host, [...UNINSTALL, '--purge', '--skip-check', 'nvke.workload-clusters']);
    expect(await kubectl('get', 'pvc', '-A', '-o', 'name')).toBe('');
    expect(await kubectl('get', 'clusters', '-o', 'name')).toContain('tenant');
  });

  test.runIf(fullRun)('a PVC that stays Pending is reported', async () => {
    await host.write('/srv/class.yaml', 'storageClass: absent');
    const args = [...FIRST, ...set('values-for=postgresql=/srv/class.yaml'), '--timeout', '45s'];
    expect((await slipwayJson(host, args, { env })).error.code).toBe('nvke-claim-pending');
  });
});
