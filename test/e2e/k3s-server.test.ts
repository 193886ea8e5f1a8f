// What a k3s server gives its users, and how it takes a change of options. To a laptop it is an existing cluster.
import { expect } from 'vitest';
import { parse } from 'yaml';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { changed, hostState, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const dev = { user: 'dev' };
const INSTALL = ['install', '--yes', '--no-agent'];
const DATA = "/srv/it's data";
const KUBECTL = '/usr/local/bin/kubectl';

let server: Host;
let before: string;
const lab = useLab(async (lab) => {
  server = await lab.host('server');
  before = await hostState(server);
  // k3s's SELinux package makes such directories, and they are no leftovers.
  await server.must(['mkdir', '-p', '/var/lib/kubelet/pods', `${DATA}/agent/containerd/overlayfs/snapshots`]);
});

async function expectNodes(host: Host, user: string, setUp = ':') {
  expect(await host.run(`${setUp}; kubectl get nodes`, { user })).toMatchObject({
    stdout: expect.stringMatching(/^server +Ready/m),
    stderr: '',
  });
}

const test = useSteps();

test.step("on k3s, kubectl works without set-up for the user and for root, and k3s's files stay private", async () => {
  const { stderr } = await server.slipway([...INSTALL, '--cluster-type', 'k3s', '--data-dir', DATA], dev);
  expect(stderr).toMatch(/^Next:\n {2}kubectl get nodes +# Use the cluster$/m);
  await expectNodes(server, 'dev');
  await expectNodes(server, 'root');
  expect((await server.run('kubectl get nodes', { user: 'guest' })).code).toBe(1);
  expect(await server.must('find /etc/rancher -type f -perm /044')).toBe('');
});

test("where an earlier Slipway left k3s's link, a rerun replaces it and restarts nothing", async () => {
  await server.must(`ln -sf k3s ${KUBECTL}`);
  const { stderr } = await server.run('kubectl get nodes', dev);
  expect(stderr).toContain('50-slipway.yaml: permission denied');
  expect(stderr).toContain('Unable to read /etc/rancher/k3s/k3s.yaml');
  await server.must('rm -r /home/dev/.rancher');
  expect(changed(await succeed(server, INSTALL, dev))).toEqual(['k3s.kubectl']);
  await expectNodes(server, 'dev');
});

test("root does not follow a link in the user's home to a file of its own", async () => {
  await server.write('/srv/roots/config', 'kind: Config\n');
  await server.must('mv .kube .kube.real && ln -s /srv/roots .kube', dev);
  expect((await succeed(server, INSTALL, dev)).stderr).toContain('dev cannot read or change /home/dev/.kube/config');
  expect(await server.must('cat /srv/roots/*')).toBe('kind: Config\n');
  await server.must('rm .kube && mv .kube.real .kube && sudo rm -r /srv/roots', dev);
});

test('on an existing cluster, a machine with no kubectl gets one and the command to use it, until the uninstall', async () => {
  const laptop = await lab.host('laptop');
  const admin = await server.read('/etc/rancher/k3s/k3s.yaml');
  await laptop.write('/home/dev/my cluster', admin.replace('127.0.0.1', server.address), dev);
  const state = await hostState(laptop);
  const named = ['--kubeconfig', '/home/dev/my cluster'];

  await lab.mirror.fault('/kubectl', { corrupt: true });
  const without = await laptop.slipway([...INSTALL, ...named], dev);
  await lab.mirror.clearFaults();
  expect(without).toMatchObject({ code: 0, stdout: expect.stringContaining('This machine has no kubectl') });

  const { stdout } = await laptop.slipway([...INSTALL, ...named], dev);
  await expectNodes(laptop, 'dev', /For plain `kubectl` to use the cluster, run:\n(.*)/.exec(stdout)[1]);
  expect((await succeed(laptop, ['uninstall', '--force', ...named], dev)).removes).toContain(
    '/home/dev/.local/bin/kubectl',
  );
  await laptop.must('rm -r .cache .kube .local/state && rmdir .local', dev);
  expect(await hostState(laptop)).toBe(state);
});

test("under sudo, the user's credential plugin runs as them, once for Slipway and Helm together", async () => {
  const laptop = await lab.host('desktop');
  const admin = parse((await server.read('/etc/rancher/k3s/k3s.yaml')).replace('127.0.0.1', server.address));
  const [{ user }] = admin.users;
  const apiVersion = 'client.authentication.k8s.io/v1';
  const status = user.token
    ? { token: user.token }
    : { clientCertificateData: atob(user['client-certificate-data']), clientKeyData: atob(user['client-key-data']) };
  admin.users[0].user = { exec: { apiVersion, command: 'cloud-login', interactiveMode: 'Never' } };
  const plugin = '#!/bin/sh\necho "$(id -un) for $(cat /proc/$PPID/comm)" >>~/logins\ncat ~/credential\n';
  await laptop.must('mkdir -p .kube .local/bin', dev);
  await laptop.write('/home/dev/.kube/config', JSON.stringify(admin), dev);
  await laptop.write('/home/dev/credential', JSON.stringify({ apiVersion, kind: 'ExecCredential', status }), dev);
  await laptop.write('/home/dev/.local/bin/cloud-login', plugin, { ...dev, mode: 0o755 });

  const settings = Object.entries(laptop.settings).map(([name, value]) => `${name}=${value}`);
  const slipway = ['sudo', 'env', ...settings, laptop.slipwayPath];
  const named = ['--kubeconfig', '.kube/config', '--log-file', 'logs/run.log'];
  await laptop.must([...slipway, ...INSTALL, '--cert-manager', ...named], dev);
  await laptop.must([...slipway, 'uninstall', '--force', ...named], dev);
  expect(await laptop.read('/home/dev/logins')).toBe('dev for slipway\n'.repeat(2));
  expect(await laptop.must('stat -c %U logs/run.log && find . ! -user dev', dev)).toBe('dev\n');
});

test('a kubelet that cannot start is named, though the unit turns active and the Node still reads Ready', async () => {
  await server.write('/tmp/options.yaml', 'node-label: [node-role.kubernetes.io/db=true]\n');
  const unchecked = ['--distro-config', '/tmp/options.yaml', '--skip-check', 'node.labels'];
  expect((await slipwayJson(server, [...INSTALL, ...unchecked], dev)).error).toMatchObject({
    code: 'k3s-start-failed',
    message: expect.stringContaining('a node may not give itself a kubernetes.io label'),
  });
  // An option that kept k3s from starting is not remembered.
  await succeed(server, INSTALL, dev);
});

test.runIf(fullRun)(
  "auto-install disables k3s's Traefik, unless that would delete an object of the user's",
  async () => {
    const apply = (object: object) => server.kubectl(['apply', '-f', '-'], { input: JSON.stringify(object) });
    const classes = () => server.kubectl(['get', 'ingressclass', '-o', 'name']);
    await succeed(server, [...INSTALL, '--ingress'], dev);
    expect(await classes()).toContain('traefik');
    const schema = { openAPIV3Schema: { type: 'object' } };
    await apply({
      apiVersion: 'apiextensions.k8s.io/v1',
      kind: 'CustomResourceDefinition',
      metadata: { name: 'middlewares.traefik.io', annotations: { 'meta.helm.sh/release-name': 'traefik-crd' } },
      spec: {
        group: 'traefik.io',
        scope: 'Namespaced',
        names: { kind: 'Middleware', plural: 'middlewares' },
        versions: [{ name: 'v1alpha1', served: true, storage: true, schema }],
      },
    });
    await waitFor(() => apply({ apiVersion: 'traefik.io/v1alpha1', kind: 'Middleware', metadata: { name: 'login' } }));

    const components = ['monitoring', 'ingress', 'metrics-server', 'vpa', 'cert-manager'].map((name) => `--${name}`);
    const autoInstall = [
      'install',
      '--yes',
      '--agent',
      '--auto-install',
      ...components,
      '--skip-check',
      'monitoring.size',
    ];
    const { stderr } = await succeed(server, [...autoInstall, '--dry-run'], dev);
    expect(stderr.replace(/\s+/g, ' ')).toContain('delete its CRDs and the Middleware login');

    await server.kubectl(['delete', 'middleware', 'login']);
    const running = server.spawnSlipway(autoInstall, dev);
    await waitFor(async () => (await classes()) === '');
    // The charts that follow are not the subject here.
    await running.signal('SIGTERM');
    await running.done;
  },
);

test("a kubectl that the user installed instead of Slipway's is kept by a rerun and by the uninstall", async () => {
  await server.must(`install /opt/lab/kubernetes/1.34.3/kubectl ${KUBECTL}`);
  expect(changed(await succeed(server, [...INSTALL, '--no-auto-install'], dev))).not.toContain('k3s.kubectl');
  await expectNodes(server, 'dev');
  await server.must('rm -r /home/dev/.kube/cache /root/.kube /home/guest/.kube -f');
  await succeed(server, ['uninstall', '--force', '--uninstall-k3s'], dev);
  await server.must(`cmp /opt/lab/kubernetes/1.34.3/kubectl ${KUBECTL} && rm ${KUBECTL}`);
  // These were there before the install, so they stay, with nothing in them.
  await server.must(['rmdir', '/var/lib/kubelet', `${DATA}/agent`, DATA]);
  expect(await hostState(server)).toBe(before);
});
