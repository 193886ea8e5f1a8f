// Which cluster a command acts on, that it says so, and that it changes nothing before it may.
import { describe, expect, onTestFinished } from 'vitest';
import { parse } from 'yaml';
import { fullRun, type Host, type RunOptions, useLab, waitFor } from '../lab/index.ts';
import { serve } from './preflight/checking.ts';
import { slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const TUNNEL = '127.0.0.1:64431';
const ADMIN = '/etc/rancher/k3s/k3s.yaml';
const RECEIPT = ['-n', 'kube-system', 'configmap/slipway-receipt'];
const RECIPE = {
  format: 1,
  name: 'demo',
  steps: [
    { apply: { namespace: 'demo', objects: [{ apiVersion: 'v1', kind: 'ConfigMap', metadata: { name: 'a' } }] } },
  ],
};
const dev = { user: 'dev' };
const guest = { user: 'guest' };

/** Slipway made the k3s of `local` and of `prod`, and not that of `staging`. The laptop has none. */
let local: Host;
let prod: Host;
let staging: Host;
let laptop: Host;

const lab = useLab(async (lab) => {
  const withK3s = async (name: string, options?: RunOptions) => {
    const host = await lab.host(name);
    await succeed(host, ['install', '--yes', '--cluster-name', name], options);
    return host;
  };
  [local, prod, { host: staging }, laptop] = await Promise.all([
    withK3s('local', dev),
    withK3s('prod'),
    lab.cluster('staging'),
    lab.host('laptop'),
  ]);
  await addContext(laptop, 'root', 'local', local);
  await addContext(laptop, 'guest', 'staging', staging);
  await addContext(laptop, 'guest', 'prod', prod);
});

/** Gives a user a context for the k3s on `server`, and makes it the current one. */
async function addContext(host: Host, user: string, name: string, server: Host, address = `${server.address}:6443`) {
  const path = `${user === 'root' ? '' : '/home'}/${user}/.kube/config`;
  const config = (await host.exists(path)) ? parse(await host.read(path)) : { apiVersion: 'v1', kind: 'Config' };
  const { clusters, users } = parse(await server.read(ADMIN));
  const entries = {
    clusters: { cluster: { ...clusters[0].cluster, server: `https://${address}` } },
    users: { user: users[0].user },
    contexts: { context: { cluster: name, user: name } },
  };
  for (const [part, entry] of Object.entries(entries)) config[part] = [...(config[part] ?? []), { name, ...entry }];
  await host.write(path, JSON.stringify({ ...config, 'current-context': name }), { user, mode: 0o600 });
}

const kubectl = (host: Host, ...args: string[]) => host.kubectl(args, { kubeconfig: ADMIN });
const k3sState = async (host: Host) => (await host.run('systemctl is-active k3s')).stdout.trim();
/** It differs once the agent's Deployment has been changed or made anew, and is empty when there is none. */
const agentOf = (host: Host) =>
  kubectl(host, '-n', 'pipeops-system', 'get', 'deployments', '-ojsonpath={..metadata.uid}{..metadata.generation}');
const receiptOf = async (host: Host) =>
  JSON.parse(JSON.parse(await kubectl(host, 'get', ...RECEIPT, '-ojson')).data['receipt.json']);

async function answerNo(host: Host, args: string[]) {
  const running = host.spawnSlipway(args, { tty: true });
  await running.waitForText(/Yes +\/ .*No/);
  running.type('n');
  expect((await running.done).code, running.text).toBe(1);
  expect(running.text).toContain('Nothing was changed');
}

/** Runs a command that must name its target before it shows any step. */
async function expectTargetFirst(host: Host, args: string[], options?: RunOptions) {
  // Only --verbose shows the steps that change nothing.
  const { steps, stderr } = await succeed(host, [...args, '--verbose'], options);
  const shown = steps.map(({ title }) => stderr.indexOf(title)).filter((place) => place >= 0);
  expect.soft(shown, `${args.join(' ')} shows no step`).not.toEqual([]);
  expect.soft(stderr.slice(0, Math.min(...shown)), args.join(' ')).toMatch(/^Target: \S/m);
}

/** The first uninstall has just removed something else, and the current context is prod. */
async function expectRepeatToSpareProd(host: Host, options: RunOptions) {
  const before = await agentOf(prod);
  expect(before).not.toBe('');
  expect((await succeed(host, ['uninstall', '--dry-run'], options)).removes ?? []).toEqual([]);
  const { code, stdout, stderr } = await host.slipway(['uninstall', '--force'], options);
  expect(code, stderr).toBe(0);
  expect((stdout + stderr).replaceAll(/\s+/g, ' ')).toMatch(/\bprod\b.*was not changed/);
  expect(await agentOf(prod)).toBe(before);
}

/** As `ssh -L` would, puts the k3s of `far` on a loopback port of `near`, under the context `other`. */
async function addTunnel(near: Host, far: Host) {
  const forward = `const net = require('net');
    net.createServer((socket) => require('stream').pipeline(socket, net.connect(6443, '${far.address}'), socket, () => {}))
      .listen(64431, '127.0.0.1');`;
  await serve(near, 'tunnel', 64431, forward);
  for (const user of ['root', 'dev']) await addContext(near, user, 'other', far, TUNNEL);
}

async function expectUninstallOfOtherToSpare(near: Host) {
  const state = async () => [await near.must('systemctl show --property MainPID k3s'), await agentOf(near)];
  const before = await state();
  const command = ['uninstall', '-k', '--force', '--context', 'other'];
  // Both look first, since the first real run leaves the second less to mistake for this host's k3s.
  const deleters: string[] = [];
  for (const user of ['root', 'dev']) {
    const { steps } = await succeed(near, [...command, '--dry-run'], { user });
    if (steps.some(({ id }) => id === 'cluster.delete')) deleters.push(user);
  }
  expect(deleters).toEqual([]);
  for (const user of ['dev', 'root']) {
    expect((await succeed(near, command, { user })).target, user).toContain(TUNNEL);
    expect(await state(), user).toEqual(before);
  }
}

const test = useSteps();

describe('the settings that are passed to root', () => {
  const FILE = 'handoff.json';
  const handoff = (settings: object, environment = {}) =>
    JSON.stringify({ overrides: { ...settings, json: true }, environment });
  async function detectWith(text: string, user = 'root') {
    await laptop.must(`umask 077; cat >${FILE}`, { user, input: text });
    return slipwayJson(laptop, ['--handoff', FILE, 'detect'], { user });
  }

  test.each(['{"mine": true}\n', 'my notes\n'])('another file is refused, and is not changed: %j', async (text) => {
    const { code } = await detectWith(text);
    expect((await laptop.run(['cat', FILE])).stdout).toBe(text);
    expect(code).toBe(64);
  });

  test('they are validated like settings from the command line', async () => {
    expect(await detectWith(handoff({ dataDir: '/srv/k3s' }))).toMatchObject({
      code: 0,
      settings: { dataDir: '/srv/k3s' },
    });
    for (const overrides of [{ namespace: 'Not a name' }, { clusterType: 'swarm' }])
      expect.soft((await detectWith(handoff(overrides))).code, JSON.stringify(overrides)).toBe(64);
  });

  test('only the variables that Slipway forwards are applied', async () => {
    // Each of them leaves a file in /root/seen when it reaches a program that Slipway starts.
    await laptop.write('/root/bin/docker', '#!/bin/sh\n: >/root/seen/path\nexit 1\n', { mode: 0o755 });
    const env = { PATH: '/root/bin:/usr/sbin:/usr/bin', LD_DEBUG: 'libs', LD_DEBUG_OUTPUT: '/root/seen/loader' };
    await laptop.must('mkdir seen');
    await succeed(laptop, ['detect'], { env });
    expect(await laptop.must('ls seen; rm seen/*')).toMatch(/loader.*path/s);

    expect((await detectWith(handoff({}, env))).code).toBe(0);
    expect(await laptop.must('ls seen')).toBe('');
  });

  test('an ordinary user is refused', async () => {
    expect((await detectWith(handoff({}), 'dev')).code).toBe(64);
  });
});

test('no other user can open the locks, though their directory was open to all', async () => {
  const mode = () => local.must('stat -c %a /run/slipway');
  expect.soft(await mode()).toBe('700\n');
  await local.must('chmod 755 /run/slipway');
  await succeed(local, ['install']);
  expect.soft(await mode()).toBe('700\n');
  expect(await local.exists('/run/slipway/host.lock')).toBe(true);
  expect((await local.run('cat /run/slipway/host.lock', guest)).stderr).toContain('Permission denied');
});

describe('from a laptop whose current context is prod', () => {
  const installOnStaging = () => succeed(laptop, ['install', '--context', 'staging', '--no-verify'], guest);

  test.step('uninstall names the context and the server before its list', async () => {
    await installOnStaging();
    const { stderr, target } = await succeed(laptop, ['uninstall', '--dry-run'], guest);
    expect(stderr).toContain('This removes');
    for (const text of [stderr.split('This removes')[0], target]) {
      expect(text).toMatch(/\bstaging\b/);
      expect(text).toContain(`https://${staging.address}:6443`);
    }
  });

  test("with no terminal, --yes answers uninstall's question", async () => {
    expect((await slipwayJson(laptop, ['uninstall'], guest)).error?.code).toBe('not-confirmed');
    expect(await agentOf(staging)).not.toBe('');
    await succeed(laptop, ['uninstall', '--yes', '--keep-data'], guest);
    expect(await agentOf(staging)).toBe('');
  });

  test.step('a repeated uninstall does not act on prod', async () => {
    await installOnStaging();
    await succeed(laptop, ['uninstall', '--force'], guest);
    expect(await agentOf(staging)).toBe('');
    await expectRepeatToSpareProd(laptop, guest);
  });

  test('under sudo, where the records belong to another account, a repeated uninstall does not act on prod', async () => {
    await laptop.must('test ! -e /var/lib/slipway/receipts');
    await expectRepeatToSpareProd(laptop, { env: { SUDO_USER: 'guest' } });
  });

  test.runIf(fullRun)('a purge does not act on prod', async () => {
    await succeed(prod, ['uninstall', '--force', '--keep-data']);
    onTestFinished(async () => void (await succeed(prod, ['install'])));
    expect((await succeed(laptop, ['data', 'purge', '--dry-run'], guest)).removes).toBeUndefined();
  });
});

test('each command that changes something names its target first', async () => {
  await local.write('/root/demo.yaml', JSON.stringify(RECIPE));
  await expectTargetFirst(local, ['app', 'install', './demo.yaml']);
  await succeed(local, ['cluster-info']);
  await expectTargetFirst(local, ['token', 'revoke', (await succeed(local, ['token', 'list'])).tokens[0].id]);
  for (const command of ['install --log-level warn', 'upgrade --log-level warn', 'backup', 'uninstall'])
    await expectTargetFirst(local, [...command.split(' '), '--dry-run']);
});

test.runIf(fullRun)('restore, data purge and real runs of other commands name their target first', async () => {
  const onStaging = (...args: string[]) => expectTargetFirst(laptop, [...args, '--context', 'staging'], guest);
  await onStaging('install');
  await onStaging('backup', '--output', 'agent.tar.gz');
  await onStaging('restore', 'agent.tar.gz', '--force', '--no-verify');
  await onStaging('uninstall', '--keep-data', '--force');
  await onStaging('data', 'purge', '--force');
});

describe('nothing starts before the checks have passed and the user has agreed', () => {
  test("an install that fails a check leaves someone else's k3s stopped", async () => {
    await staging.must('systemctl stop k3s; mount --mkdir --read-only -t tmpfs tmpfs /var/lib/cni');
    const { error, stderr } = await slipwayJson(staging, ['install']);
    await staging.must('umount /var/lib/cni');
    expect(error?.code, stderr).toBe('preflight-failed');
    expect(await k3sState(staging)).toBe('inactive');
  });

  test("an install that the user declines leaves someone else's k3s stopped", async () => {
    await staging.must('systemctl stop k3s');
    onTestFinished(() => staging.destroy());
    await answerNo(staging, ['install', '--cluster-name', 'staging']);
    expect(await k3sState(staging)).toBe('inactive');
  });

  test('an upgrade that the user declines creates no pod to check whether latest has moved', async () => {
    // Events outlast the pod that they are about.
    const events = ['events', '--field-selector=involvedObject.kind=Pod', '-ojsonpath={..involvedObject.name}'];
    const podsEver = async () => new Set((await kubectl(local, '-n', 'pipeops-system', 'get', ...events)).split(' '));
    const before = await podsEver();
    await answerNo(local, ['upgrade', '--log-level', 'warn']);
    expect(await podsEver()).toEqual(before);
  });

  test.step('an upgrade that the user declines leaves k3s stopped', async () => {
    // For the next test, which finds k3s stopped and so spares a restart.
    await succeed(laptop, ['install', '--kubeconfig', '/root/.kube/config', '--log-level', 'debug']);
    await local.must('systemctl stop k3s');
    await answerNo(local, ['upgrade', '--version', 'main-90d1e8e']);
    expect(await k3sState(local)).toBe('inactive');
  });
});

describe("the cluster's receipt", () => {
  test.step('a setting that another machine changed survives an install that starts k3s', async () => {
    await local.must('systemctl stop k3s');
    const { settings } = await succeed(local, ['install']);
    expect([settings.logLevel, (await receiptOf(local)).settings.logLevel]).toEqual(['debug', 'debug']);
  });

  test('a receipt in a newer format is reported as too new', async () => {
    const receipt = await receiptOf(local);
    const save = (content: object) =>
      kubectl(local, 'patch', ...RECEIPT, '-p', JSON.stringify({ data: { 'receipt.json': JSON.stringify(content) } }));
    const newer = { ...receipt, format: receipt.format + 1 };
    await save(newer);
    onTestFinished(async () => void (await save(receipt)));
    for (const command of [['status'], ['install'], ['uninstall', '--force']]) {
      const { error, stderr, findings } = await slipwayJson(local, command);
      expect.soft(error?.code, command[0]).toBe('receipt-too-new');
      expect
        .soft(stderr + JSON.stringify(findings), command[0])
        .not.toMatch(/does not (answer|respond)|is unreachable/);
    }
    expect(await receiptOf(local)).toEqual(newer);
  });
});

describe('on a server that reaches another k3s through a tunnel', () => {
  test.step('the type k3s with the context of the other is refused', async () => {
    await addTunnel(local, prod);
    await local.must('cp .kube/config other.yaml');
    for (const [user, flag] of [
      ['root', '--context=other'],
      ['dev', '--context=other'],
      ['root', '--kubeconfig=other.yaml'],
    ]) {
      const command = ['uninstall', '-k', '--dry-run', '--cluster-type', 'k3s', flag];
      expect.soft(await slipwayJson(local, command, { user }), `${user} ${flag}`).toMatchObject({
        code: 64,
        error: { code: 'ambiguous-cluster' },
      });
    }
  });

  test.step("uninstalling the other cluster does not change this host's k3s or its agent", async () => {
    await expectUninstallOfOtherToSpare(local);
    expect(await agentOf(prod)).toBe('');
  });

  test.step("this host's own context still removes its k3s, and a plain uninstall then does not act on prod", async () => {
    await Promise.all([succeed(prod, ['install', '--no-verify']), succeed(local, ['install'], dev)]);
    await addContext(local, 'dev', 'prod', prod);
    await succeed(local, ['uninstall', '-k', '--force', '--context', 'slipway-k3s'], dev);
    expect(await local.exists('/var/lib/rancher/k3s')).toBe(false);
    await expectRepeatToSpareProd(local, dev);
  });
});

test('with no record at all, uninstall acts on the current context, and names it', async () => {
  await laptop.must('rm -r /var/lib/slipway');
  await addContext(laptop, 'dev', 'prod', prod);
  expect(await agentOf(prod)).not.toBe('');
  const { target, removes } = await succeed(laptop, ['uninstall', fullRun ? '--force' : '--dry-run'], dev);
  expect(removes.join()).toContain('agent');
  if (fullRun) expect(await agentOf(prod)).toBe('');
  expect(target).toMatch(/\bprod\b/);
  expect(target).toContain(`https://${prod.address}:6443`);
});

test.runIf(fullRun)('a restored copy, which has the same UID, is not mistaken for the original', async () => {
  const copy = await lab.host('copy');
  await succeed(prod, ['install']);
  await expectTargetFirst(prod, ['backup', '--output', 'backup.tar.gz']);
  const backup = Buffer.from(await prod.must('base64 backup.tar.gz'), 'base64');
  await copy.write('/root/backup.tar.gz', backup, { mode: 0o600 });
  await expectTargetFirst(copy, ['restore', 'backup.tar.gz', '--no-verify']);
  const uid = (host: Host) => waitFor(() => kubectl(host, 'get', 'ns/kube-system', '-ojsonpath={.metadata.uid}'));
  expect(await uid(copy)).toBe(await uid(prod));

  await addTunnel(prod, copy);
  await expectUninstallOfOtherToSpare(prod);
  expect(await agentOf(copy)).toBe('');
});
