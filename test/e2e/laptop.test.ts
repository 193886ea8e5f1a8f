// A laptop's Docker and its clusters as people have them, and advice that is tested by following it.
import { describe, expect, test } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { releasedSlipway } from '../lab/released.ts';
import { interrupt, logged } from './support/interrupt.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const user = 'dev';
const SLIPWAY = '/opt/lab/dist/slipway';
const STATE = '/home/dev/.local/state/slipway';
const ON_KIND = ['install', '--cluster-type', 'kind', '--yes', '--no-agent'];
const WITH_BAD_CONFIG = [...ON_KIND, '--distro-config', '/srv/wrong.yaml'];
let laptop: Host;

const lab = useLab(async (lab) => {
  const mounts = fullRun ? { '/opt/released': await releasedSlipway() } : {};
  laptop = await lab.host('laptop', { docker: true, mounts });
  await laptop.write('/srv/wrong.yaml', 'networking:\n  noSuchKey: 1\n');
});

const slipway = (args: string[], env = {}) => slipwayJson(laptop, args, { user, env });
const must = (script: string) => laptop.must(script, { user });
const records = () => must(`ls ${STATE}/receipts ${STATE}/clusters 2>/dev/null | grep -- - || true`);
const ids = ({ findings }, level: string) => findings.filter((each) => each.level === level).map(({ id }) => id);
const commandsIn = (advice: string) => [...advice.matchAll(/`(.+?)`/g)].map(([, command]) => command);
/** Runs a line of shell with the lab's settings, and `slipway` on the PATH. */
const follow = (host: Host, line: string, env = {}) =>
  host.run(`PATH=/opt/lab/dist:$PATH; ${line}`, { user, env: { ...lab.settings, ...env } });

test('a daemon on another machine is refused before any change, and following the advice fixes that', async () => {
  const address = `tcp://${lab.blackhole}:2375`;
  await must(`docker context create far --docker host=ssh://dev@${lab.blackhole}`);
  for (const env of [{ DOCKER_HOST: address }, { DOCKER_CONTEXT: 'far' }, {}]) {
    if (Object.keys(env).length === 0) await must('docker context use far');
    const refused = await slipway(ON_KIND, env);
    expect([refused.code, ids(refused, 'fail'), refused.steps]).toEqual([1, ['runtime.daemon'], []]);
    const [advice] = commandsIn(refused.findings.find(({ id }) => id === 'runtime.daemon').fix);
    const { code, stdout } = await follow(laptop, `${advice}; slipway check --cluster-type kind`, env);
    expect(code, stdout).toBe(0);
  }
  expect(await records()).toBe('');
});

test('a failed create leaves no record', async () => {
  expect((await slipway(WITH_BAD_CONFIG)).error.code).toBe('distro-config-refused');
  expect(await records()).toBe('');
});

test("under sudo, an uninstall does not ignore the user's cluster, whatever they uninstalled last", async () => {
  const files = `${STATE}/receipts/kind-mine.json ${STATE}/uninstalled.json`;
  await must(`mkdir -p ${STATE}/receipts; touch ${files}`);
  for (const named of [[], ['--cluster-type', 'kind']]) {
    const env = { SUDO_USER: user, KIND_CLUSTER_NAME: 'mine' };
    const { code, error } = await slipwayJson(laptop, ['uninstall', '-k', '--force', ...named], { env });
    expect.soft([code, error?.fix]).toEqual([2, 'Run the same command as dev, without sudo.']);
  }
  await must(`rm ${files}`);
});

test.runIf(fullRun)('a k3s that could not be downloaded makes only a removal ambiguous', async () => {
  const host = await lab.host('tried');
  await slipwayJson(host, [
    'install',
    '--cluster-type',
    'k3s',
    '--yes',
    '--no-agent',
    '--kubernetes-version',
    'v1.34.99',
    '--skip-check',
    'online.downloads',
  ]);
  expect(await host.exists('/var/lib/slipway/receipts/k3s.json')).toBe(true);
  await host.must(`mkdir -p ${STATE}/receipts; echo damaged >${STATE}/receipts/kind-mine.json`, { user });
  const errorOf = async (...args: string[]) => (await slipwayJson(host, args, { user })).error;
  expect((await errorOf('status')).message).toContain('kind cluster mine');
  expect((await errorOf('uninstall', '--uninstall-k3s', '--dry-run')).code).toBe('ambiguous-cluster');
  await host.destroy();
});

test.runIf(fullRun).each(['k3d', 'minikube'])('a failed create on %s leaves no record', async (type) => {
  // The lab has neither this image nor this version.
  const env = { SLIPWAY_NODE_IMAGE: 'registry.lab.test/no/such:1', KUBERNETES_VERSION: 'v1.32.1' };
  const { steps } = await slipway(['install', '--cluster-type', type, '--yes', '--no-agent'], env);
  expect(steps).toContainEqual(expect.objectContaining({ id: 'cluster.start', outcome: 'failed' }));
  expect(await records()).toBe('');
});

describe.runIf(fullRun)('with a kind cluster', () => {
  const PROOF = `${STATE}/volumes/kind-pipeops/proof`;
  const REMOVE = ['uninstall', '--uninstall-cluster', '--force'];

  const test = useSteps();

  test.step("it is created although Docker is set to another CPU's images", async () => {
    await succeed(laptop, ON_KIND, { user, env: { DOCKER_DEFAULT_PLATFORM: 'linux/arm64' } });
    await must(`touch ${PROOF}`);
  });

  test("neither an interrupted create nor the first release's failed one makes a command ambiguous", async () => {
    const env = (name: string) => ({ user, env: { ...lab.settings, KIND_CLUSTER_NAME: name } });
    await laptop.run(['/opt/released/dist/slipway', ...WITH_BAD_CONFIG], env('old'));
    expect(await records()).toContain('kind-old.json');
    await interrupt(laptop, [SLIPWAY, ...ON_KIND], '[[ $(docker ps -qf name=second) ]]', env('second'), 'INT');
    expect.soft(await must('docker ps -aqf name=second')).toBe('');
    await succeed(laptop, ['status'], { user });
    for (const name of ['old', 'second']) await succeed(laptop, REMOVE, env(name));
    expect(await records()).toBe('kind-pipeops\nkind-pipeops.json\n');
  });

  test('settings that cannot take effect are findings, and are not remembered', async () => {
    const asked = ['--workers', '2', '--pod-cidr', '10.50.0.0/16', '--kubernetes-version', '1.33.4', '--wireguard'];
    const result = await succeed(laptop, ['install', ...asked], { user });
    const names = ['kubernetes-version', 'wireguard', 'pod-cidr', 'workers'];
    expect(ids(result, 'warn').filter((id) => id.startsWith('setting.'))).toEqual(names.map((id) => `setting.${id}`));
    expect(changed(result)).toEqual([]);
    expect(ids(await slipway(['install', '--ingress', '--dry-run']), 'warn')).toContain('setting.ingress');
  });

  test('another daemon does not prove that the cluster is gone, whether or not its daemon is recorded', async () => {
    const flags = '--bridge none --iptables=false --ip6tables=false --data-root /var/lib/other --exec-root /run/other';
    laptop.spawn(`dockerd --host unix:///run/other.sock --pidfile /run/other.pid ${flags}`);
    await must('docker context create other --docker host=unix:///run/other.sock; docker context use other');
    await waitFor(() => must('docker info'));
    const refusal = async () => {
      const results = [await slipway(['status']), await slipway(['install']), await slipway(REMOVE)];
      expect(results.map(({ error }) => error?.code)).toEqual(Array(3).fill('runtime-changed'));
      expect(await laptop.exists(PROOF)).toBe(true);
      return results[0].error;
    };
    const [advice] = commandsIn((await refusal()).fix);

    const path = `${STATE}/receipts/kind-pipeops.json`;
    const withoutNote = JSON.parse(await laptop.read(path), (key, value) => (key === 'daemon' ? undefined : value));
    await laptop.write(path, JSON.stringify(withoutNote), { user, mode: 0o600 });
    await refusal();
    expect((await follow(laptop, `${advice}; slipway status`)).code).toBe(0);
  });

  test('an install that is interrupted elsewhere, and a second cluster, get advice that works', async () => {
    const server = await lab.host('server');
    const install = [SLIPWAY, 'install', '--yes', '--no-agent'];
    await interrupt(server, install, logged('step cluster.start: started'), { env: lab.settings }, 'INT');
    await server.must('systemctl stop k3s');
    expect.soft((await slipwayJson(server, ['uninstall'])).keeps?.join()).toContain('--uninstall-cluster');

    await succeed(server, install.slice(1));
    await server.kubectl(['create', '-f', '-'], {
      input: JSON.stringify({ apiVersion: 'v1', kind: 'Node', metadata: { name: 'w2' } }),
    });
    const planned = await succeed(server, ['uninstall', '--uninstall-k3s', '--dry-run']);
    expect.soft(planned.keeps.join()).toContain('worker w2');
    expect.soft(ids(planned, 'warn')).toContain('uninstall.workers');

    const admin = await server.read('/etc/rancher/k3s/k3s.yaml');
    await laptop.write('/home/dev/new kc', admin.replace('127.0.0.1', server.address), { user });
    await succeed(laptop, ['install', '--yes', '--kubeconfig', '/home/dev/new kc'], { user });
    const choices = (await slipway(['cluster-info'])).error.fix.replace(/^Select one: |\.$/g, '').split('; or ');
    expect(choices).toHaveLength(2);
    for (const [flags, variable = ''] of choices.map((choice) => choice.split(' with '))) {
      const { code, stderr } = await follow(laptop, `${variable} slipway cluster-info ${flags}`);
      expect(code, stderr).toBe(0);
    }
  });

  test('once it is stopped and pruned, the advice of status recreates it, and its files are kept', async () => {
    await must('docker stop -t 1 pipeops-control-plane; docker system prune --force');
    const { error } = await slipway(['status', '--cluster-type', 'kind']);
    const { code, stderr } = await follow(laptop, commandsIn(error.fix)[0]);
    expect(code, stderr).toBe(0);
    expect(await laptop.exists(PROOF)).toBe(true);
  });
});
