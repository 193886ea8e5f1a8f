// Whatever kubectl reaches, Slipway reaches, and as the same user. The API server's audit log says who each of them was.
import { describe, expect, test } from 'vitest';
import { parse, stringify } from 'yaml';
import { bundle } from '../lab/build/standins.ts';
import { kubernetesDirectory } from '../lab/build/tools.ts';
import { type Cluster, fullRun, type Host, quote, useLab, waitFor } from '../lab/index.ts';
import { kubeconfigForms, type World } from '../lab/kubeconfig-forms.ts';
import { slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const KUBECTL = `${kubernetesDirectory()}/kubectl`;
const ADMIN = '/etc/rancher/k3s/k3s.yaml';
const TLS = '/var/lib/rancher/k3s/server/tls';
const AUDIT = '/var/log/audit.json';
const CHECK = ['check', '--cluster-type', 'existing'];
const NAMES = { admin: 'system:admin', ops: 'system:serviceaccount:kube-system:ops' };
const dev = { user: 'dev' };

let cluster: Cluster;
let laptop: Host;
let world: World;

useLab(async (lab) => {
  const resources = [{ resources: ['namespaces'], resourceNames: ['kube-system'] }];
  const rules = [{ level: 'Metadata', verbs: ['get'], resources, omitStages: ['RequestReceived'] }];
  const files = {
    '/etc/audit.yaml': stringify({ apiVersion: 'audit.k8s.io/v1', kind: 'Policy', rules }),
    '/etc/rancher/k3s/config.yaml': stringify({
      'write-kubeconfig-mode': '0644',
      'kube-apiserver-arg': ['audit-policy-file=/etc/audit.yaml', `audit-log-path=${AUDIT}`],
    }),
  };
  [cluster, laptop] = await Promise.all([lab.cluster('server', { files }), lab.host('laptop')]);
  const { host, kubectl, kubeconfigText } = cluster;
  await kubectl(['-n', 'kube-system', 'create', 'serviceaccount', 'ops']);
  await kubectl(
    'create clusterrolebinding ops --clusterrole=cluster-admin --serviceaccount=kube-system:ops'.split(' '),
  );

  await laptop.must(`echo ${host.address} kubernetes.default.svc alias >>/etc/hosts`);
  await laptop.write('/root/admin.yaml', kubeconfigText);
  await laptop.write('/root/proxies.mjs', await bundle('kubeconfig-proxies.ts'));
  for (const end of ['crt', 'key'])
    await laptop.write(`/root/proxy.${end}`, await host.read(`${TLS}/serving-kube-apiserver.${end}`));
  const proxy = `${KUBECTL} --kubeconfig admin.yaml proxy`;
  const started = [
    `node proxies.mjs ${host.address}`,
    `${proxy} --port 8001`,
    `${proxy} --port 8002 --api-prefix /k8s/clusters/c-1/`,
  ].map((command) => laptop.spawn(command));
  for (const each of started) await each.waitForText(/}\n|Starting to serve/);

  const { clusters, users } = parse(kubeconfigText);
  world = {
    ...{ address: host.address, port: 6443, name: 'kubernetes.default.svc', alias: 'alias:6443', hidden: '10.43.0.1' },
    ca: atob(clusters[0].cluster['certificate-authority-data']),
    otherCa: await host.read(`${TLS}/client-ca.crt`),
    cert: atob(users[0].user['client-certificate-data']),
    key: atob(users[0].user['client-key-data']),
    expiredCert: await host.must(
      `cd ${TLS}; openssl req -new -key client-admin.key -subj /O=system:masters/CN=system:admin |
        openssl x509 -req -CA client-ca.crt -CAkey client-ca.key -not_before 20240101000000Z -not_after 20250101000000Z`,
    ),
    token: (await kubectl(['-n', 'kube-system', 'create', 'token', 'ops', '--duration', '5h'])).trim(),
    ports: { ...JSON.parse(started[0].stdout), plain: 8001, prefixed: 8002, closed: 9 },
  };
});

/** Whom the server took each program for, since this was last asked. */
async function identities(): Promise<Record<string, { username: string }>> {
  const lines = (await cluster.host.must(`cat ${AUDIT}; : >${AUDIT}`)).match(/{.*}/g) ?? [];
  const events = lines.map((line) => JSON.parse(line)).filter(({ responseStatus }) => responseStatus.code === 200);
  return Object.fromEntries(events.map((each) => [each.userAgent.split('/')[0], each.impersonatedUser ?? each.user]));
}

function place(directory: string, files: Record<string, string>) {
  const write = ([name, text]: string[]) =>
    `printf %s ${quote(text)} | install -D -m ${text.startsWith('#!') ? 700 : 600} /dev/stdin ${directory}/${name}`;
  return laptop.must(Object.entries(files).map(write).join('\n'), dev);
}

const blank = new Proxy({}, { get: (_, field) => (field === 'ports' ? {} : '') }) as World;

test.each(kubeconfigForms(blank).map(({ title }, index) => [title, index] as const))(
  'kubectl and Slipway agree on %s',
  async (_, index) => {
    const { files, list, env, who, says } = kubeconfigForms(world)[index];
    await place(`form${index}`, files);
    const KUBECONFIG = list.map((file) => `/home/dev/form${index}/${file}`).join(':');
    const options = { ...dev, cwd: '/', env: { ...env, KUBECONFIG } };
    const [theirs, ours] = await Promise.all([
      laptop.run([KUBECTL, 'get', 'namespace', 'kube-system'], options),
      slipwayJson(laptop, CHECK, options),
    ]);
    expect([theirs.code === 0, ours.code === 0], theirs.stderr + ours.stderr).toEqual([!!who, !!who]);
    expect(ours.stderr).not.toMatch(/Warning: |trace-warnings|internal-error/);
    if (!who) return expect(JSON.stringify([ours.findings, ours.error])).toMatch(says);
    const seen = {};
    await waitFor(async () => Object.assign(seen, await identities()).kubectl && seen.slipway);
    expect(seen.slipway).toEqual(seen.kubectl);
    expect(seen.slipway.username).toBe(NAMES[who] ?? who);
  },
);

/** A kubeconfig whose plugin runs `script`, and then gives the token. */
async function withPlugin(name: string, script: string) {
  const { files } = kubeconfigForms(world).find(({ title }) => title === 'a plugin beside the kubeconfig');
  await place(name, { ...files, 'bin/plugin': files['bin/plugin'].replace('\n', () => `\n${script}\n`) });
  return ['--kubeconfig', `/home/dev/${name}/k/config`];
}

describe('a plugin that talks to the user', () => {
  const ASK = `echo "$KUBERNETES_EXEC_INFO" | grep -q '"interactive":true'; id -un >>/home/dev/asked
    printf 'MFA code: ' >&2; read -r code; [ "$code" = 123456 ]`;

  test('asks once on the terminal, as the user, with or without sudo', async () => {
    const named = await withPlugin('mfa', ASK);
    const commands = [
      [KUBECTL, 'get', 'nodes'],
      [laptop.slipwayPath, ...CHECK],
      ['sudo', laptop.slipwayPath, ...CHECK],
    ];
    for (const command of commands) {
      const running = laptop.spawn([...command, ...named], { ...dev, tty: true });
      await running.waitForText('MFA code: ');
      running.type('123456\n');
      expect((await running.done).code, running.text).toBe(0);
    }
    expect(await laptop.read('/home/dev/asked')).toBe('dev\n'.repeat(3));
  });

  test('asks again during a step when its token expires, and no progress line is drawn over its question', async () => {
    const shortLived = `{"apiVersion":"client.authentication.k8s.io/v1beta1","status":{"token":"${world.token}","expirationTimestamp":"%s"}}`;
    const named = await withPlugin(
      'again',
      `[ -e ~/working ] || exec printf '${shortLived}' "$(date -ud '3 seconds' +%FT%TZ)"
      printf 'MFA code: ' >&2; sleep 1; printf 'now ' >&2; read -r code; touch ~/answered`,
    );
    const command = ['sh', '-c', 'touch ~/working; until [ -e ~/answered ]; do sleep 0.1; done'];
    await place('again', { 'long.yaml': stringify({ name: 'long', steps: [{ exec: { command } }] }) });
    const running = laptop.spawnSlipway(['app', 'install', './again/long.yaml', '--yes', ...named], {
      ...dev,
      tty: true,
    });
    await running.waitForText('MFA code: now ');
    running.type('123456\n');
    expect((await running.done).code, running.text).toBe(0);
  });

  test.each([true, false])('is shown while it waits, and exits with Slipway (terminal: %s)', async (tty) => {
    const named = await withPlugin('device', 'echo Open https://login.lab.test >&2; exec sleep 601');
    const running = laptop.spawnSlipway([...CHECK, ...named], { ...dev, tty });
    await running.waitForText('Open https://login.lab.test');
    if (tty) running.type('\x03');
    else await running.signal('SIGTERM');
    expect((await running.done).code).toBe(130);
    await waitFor(async () => (await laptop.run(['pgrep', '-fx', 'sleep 601'])).code === 1);
  });

  test('stops the run as interrupted when Ctrl-C reaches it first', async () => {
    const named = await withPlugin('first', 'exec env --default-signal=INT sh -c "kill -INT \\$\\$"');
    const { code, stderr } = await laptop.slipway([...CHECK, ...named], dev);
    expect(code, stderr).toBe(130);
  });
});

test('a kubeconfig may come through a pipe', async () => {
  await laptop.must(`${laptop.slipwayPath} check --kubeconfig <(cat admin.yaml)`);
});

test("a recipe's kubectl gets the plugin's credential and the proxy, and the plugin runs once", async () => {
  const named = await withPlugin('recipe', 'echo >>/home/dev/runs');
  const config = parse(await laptop.read(named[1]));
  Object.assign(config.clusters[0].cluster, {
    server: 'https://10.43.0.1',
    'proxy-url': `socks5://127.0.0.1:${world.ports.socks}`,
  });
  const steps = [{ exec: { command: [KUBECTL, 'auth', 'whoami'], expect: NAMES.ops } }];
  await place('recipe', { 'k/config': stringify(config), 'who.yaml': stringify({ name: 'who', steps }) });
  await succeed(laptop, ['app', 'install', './recipe/who.yaml', '--yes', ...named], dev);
  expect(await laptop.read('/home/dev/runs')).toBe('\n');
});

describe.runIf(fullRun)("on k3s's own host", () => {
  const INSTALL = ['install', '--yes', '--no-agent'];
  const expire = (file: string) =>
    cluster.host.must(`sed -i 's#\\(client-certificate-data: \\).*#\\1${btoa(world.expiredCert)}#' ${file}`);

  const test = useSteps();

  test.step("a link to k3s's kubeconfig works as before, after an install and after an uninstall", async () => {
    const { host } = cluster;
    await host.must(`mkdir -p .kube; ln -s ${ADMIN} .kube/config`, dev);
    const state = () =>
      host.must(
        `stat -c '%U %a %i' ${ADMIN}; md5sum ${ADMIN}; ls -I cache .kube; ${KUBECTL} get ns default -o name`,
        dev,
      );
    const before = await state();
    for (const command of [INSTALL, ['uninstall', '--force']]) {
      await succeed(host, command, dev);
      expect(await state()).toBe(before);
    }
  });

  test("a mount of k3s's kubeconfig is not changed, and a mount of the user's own file gets the entry", async () => {
    const { host } = cluster;
    await host.must(`rm .kube/config; touch .kube/config; install -m 600 /dev/null mine`, dev);
    const before = await host.read(ADMIN);
    for (const source of [ADMIN, 'mine']) {
      await host.must(`sudo mount --bind ${source} .kube/config`, dev);
      await succeed(host, INSTALL, dev);
      await host.must(`${KUBECTL} get nodes; sudo umount .kube/config`, dev);
    }
    expect([await host.read(ADMIN), await host.read('/home/dev/mine')]).toEqual([
      before,
      expect.stringContaining('slipway-k3s'),
    ]);
  });

  test('an expired certificate is reported with its fix', async () => {
    const { host } = cluster;
    await host.must('rm .kube/config', dev);
    await succeed(host, INSTALL, dev);
    await expire('/home/dev/.kube/config');
    expect((await slipwayJson(host, ['status'], dev)).error).toMatchObject({
      message: expect.stringContaining('/home/dev/.kube/config expired on 2025-01-01'),
      fix: expect.stringContaining('slipway install'),
    });
    await succeed(host, INSTALL, dev);
    await succeed(host, ['status'], dev);

    await expire(ADMIN);
    for (const command of [['status'], INSTALL]) {
      const { code, error, findings } = await slipwayJson(host, [...command, '--timeout', '60s'], dev);
      expect([code, error.code]).toEqual([1, expect.not.stringContaining('timed-out')]);
      expect(JSON.stringify([findings, error])).toMatch(/k3s.yaml expired on 2025-01-01.*slipway renew/);
    }
  });
});
