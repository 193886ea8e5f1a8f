import { beforeAll, describe, expect, test } from 'vitest';
import { createArguments } from '../../src/distros/containers/minikube.ts';
import { toolFailed } from '../../src/distros/containers/tool.ts';
import { resolveSettings } from '../../src/settings/resolve.ts';
import { fullRun, type Host, labUnavailable, useLab, waitFor } from '../lab/index.ts';
import { podWithClaim } from '../lab/workloads.ts';
import { slipwayJson } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';

const user = 'dev';
const lab = useLab();
let host: Host;

const BARE = ['--yes', '--no-agent', '--no-ingress', '--no-metrics-server'];
const ON_KIND = ['install', '--cluster-type', 'kind', ...BARE];

const slipway = (args: string[], env = {}) => slipwayJson(host, args, { user, env });
const containers = () => host.must('docker ps --all --quiet');
const kubectl = (args: string[], input?: string) => host.kubectl(args, { user, input });

async function runPodFromMirror(name: string) {
  await waitFor(() => kubectl(['apply', '-f', '-'], podWithClaim(name)));
  await kubectl(['wait', '--for=condition=Ready', '--timeout=240s', `pod/${name}`]);
}

/** A proxy on the host itself: it passes everything on to the lab's. */
async function localProxy(address: string, port: number) {
  const relay = `const net = require('net');
    net.createServer((client) => {
      const onward = net.connect(3128, 'proxy.lab.test');
      client.on('error', () => {}).pipe(onward.on('error', () => {})).pipe(client);
    }).listen(${port}, '${address}', () => console.log('listening'));`;
  await host.spawn(['node', '-e', relay]).waitForText('listening');
  return `http://ana:pa$$%25word-of-the-proxy@localhost:${port}`;
}

describe.skipIf(labUnavailable())('container clusters', () => {
  beforeAll(async () => {
    host = await lab.host('laptop', { docker: true });
  });

  describe('the real minikube', () => {
    const start = (given: object, memoryMb = 1900, more: string[] = []) => {
      const site = { key: 'minikube-parsed', settings: resolveSettings(given), facts: { privilege: 'sudo' } };
      const args = [...createArguments(site as never, { cpus: 2, memoryMb }), ...more, '-p', 'parsed', '--dry-run'];
      const env = { MINIKUBE_HOME: '/home/dev/parser', MINIKUBE_WANTUPDATENOTIFICATION: 'false' };
      return host.run(['/opt/lab/bin/minikube', ...args], { user, env });
    };
    const everything = {
      workers: 1,
      kubernetesVersion: 'v1.34.3+k3s1',
      podCidr: '10.44.0.0/16',
      serviceCidr: '10.45.0.0/16',
      nodeImage: 'registry.lab.test/kicbase:1',
    };

    test('accepts the generated arguments, and refuses an invalid one', async () => {
      const accepted = await start(everything);
      expect(accepted.stdout, accepted.stderr).toContain('dry-run validation complete');
      expect((await start(everything, 1900, ['--extra-config=kubeadm.no-such=1'])).code).toBe(14);
    });

    test('its refusal of too little memory becomes a known error', async () => {
      expect(toolFailed(['minikube'], await start({}, 900)).code).toBe('minikube-resources');
    });
  });

  describe('kind', () => {
    const test = useSteps();

    test('a proxy that listens only on loopback is refused before anything is created', async () => {
      const { code, error, stderr } = await slipway(ON_KIND, { HTTPS_PROXY: await localProxy('127.0.0.1', 3001) });
      expect([code, error.code]).toEqual([1, 'proxy-on-loopback']);
      expect(stderr).not.toContain('word-of-the-proxy');
      expect(await containers()).toBe('');
    });

    test('a configuration that kind refuses is named as the cause', async () => {
      await host.write('/srv/wrong.yaml', 'networking:\n  noSuchKey: 1\n');
      const { error } = await slipway([...ON_KIND, '--distro-config', '/srv/wrong.yaml']);
      expect(error).toMatchObject({ code: 'distro-config-refused', evidence: expect.stringContaining('noSuchKey') });
    });

    test.step('a killed create is redone, and its nodes pull through a local proxy with a private CA', async () => {
      const env = { HTTPS_PROXY: await localProxy('0.0.0.0', 3002) };
      await host.write('/srv/kind.yaml', '\uFEFFnodes:\r\n- role: control-plane\r\n  labels: {tier: mine}\r\n');
      const args = [...ON_KIND, '--distro-config', '/srv/kind.yaml'];
      const killed = host.spawnSlipway(args, { user, env });
      const halfMade = await waitFor(() => host.must('docker ps --quiet'));
      await killed.signal('SIGKILL');
      await killed.done;

      const { code, stderr } = await slipway(args, env);
      expect(code, stderr).toBe(0);
      expect(await containers()).not.toContain(halfMade);
      expect(await kubectl(['get', 'nodes', '-l', 'tier=mine', '-o', 'name'])).toBe('node/pipeops-control-plane\n');

      await lab.proxy.clearRequests();
      await runPodFromMirror('proxied');
      expect(await lab.proxy.requests()).toContainEqual(
        expect.objectContaining({
          target: 'registry.lab.test:443',
          authorization: `Basic ${btoa('ana:pa$$%word-of-the-proxy')}`,
        }),
      );
      const node = await host.must('docker inspect pipeops-control-plane');
      expect(node).toMatch(/NO_PROXY=.*10\.244\.0\.0\/16.*172\.16\.0\.0\/12/);
      expect(node + (await host.must('cat ~/.local/state/slipway/{logs,receipts}/*', { user }))).not.toContain(
        'word-of',
      );
    });

    test('a rerun removes the mirror immediately, and the CA alone still gives access to a private registry', async () => {
      const { code, stderr } = await slipway([...ON_KIND, '--unset', 'registry-mirror'], {
        SLIPWAY_REGISTRY_MIRROR: undefined,
      });
      expect(code, stderr).toBe(0);
      expect(
        await host.must('docker exec pipeops-control-plane cat /etc/containerd/certs.d/_default/hosts.toml'),
      ).not.toContain('registry.lab.test');
      await kubectl(['run', 'direct', '--image=registry.lab.test/library/busybox:1.37']);
      await kubectl(['wait', '--for=condition=Ready', '--timeout=240s', 'pod/direct']);
    });

    test('a setting that can no longer take effect is a warning, and the cluster is kept', async () => {
      const before = await containers();
      const { code, stderr } = await slipway([...ON_KIND, '--workers', '2']);
      expect(code, stderr).toBe(0);
      expect(stderr.replace(/\s+/g, ' ')).toContain('a change of --workers has no effect');
      expect(await containers()).toBe(before);
    });

    test.step("with the receipt lost, the cluster is still recognised as Slipway's and is not recreated", async () => {
      const before = await containers();
      await host.must('rm ~/.local/state/slipway/receipts/*', { user });
      const { code, stderr } = await slipway(ON_KIND);
      expect(code, stderr).toBe(0);
      expect(await containers()).toBe(before);
      const { made } = JSON.parse(await host.read('/home/dev/.local/state/slipway/receipts/kind-pipeops.json'));
      expect(made).toContainEqual(expect.objectContaining({ kind: 'cluster', id: 'kind-pipeops' }));
    });

    test("a cluster that the user created instead of Slipway's is reused, and uninstall keeps it", async () => {
      const kind = '/opt/lab/bin/kind --name pipeops --kubeconfig ~/theirs';
      await host.must(`${kind} delete cluster; ${kind} create cluster --image ${lab.settings.SLIPWAY_NODE_IMAGE}`, {
        user,
      });
      const theirs = await containers();

      const installed = await slipway(ON_KIND);
      expect(installed.code, installed.stderr).toBe(0);
      expect(installed.stderr).toContain('not created by Slipway');
      expect(await kubectl(['get', 'nodes', '-l', '!tier', '-o', 'name'])).toBe('node/pipeops-control-plane\n');

      const removed = await slipway(['uninstall', '--force', '--uninstall-cluster']);
      expect(removed.code, removed.stderr).toBe(0);
      expect(await host.must('docker ps --quiet')).toBe(theirs);
      await host.must(`${kind} delete cluster`, { user });
    });
  });

  test.runIf(fullRun)("k3d honours the script's variables, and a $ in a proxy's password", async () => {
    const env = {
      CLUSTER_TYPE: 'k3d',
      K3D_CLUSTER_NAME: ' "Team" ',
      K3D_AGENTS: '1\r',
      K3D_API_PORT: '6550',
      K3D_K3S_VERSION: 'v1.33.4-k3s1',
      HTTPS_PROXY: await localProxy('0.0.0.0', 3003),
      SLIPWAY_NODE_IMAGE: undefined,
    };
    const { code, stderr } = await slipway(['install', ...BARE], env);
    expect(code, stderr).toBe(0);
    const onTeam = ['--context', 'slipway-k3d-team'];
    const versions = await kubectl([...onTeam, 'get', 'nodes', '-o', 'jsonpath={..kubeletVersion}']);
    expect(versions).toMatch(/^v1\.33\.4\S* v1\.33\.4\S*$/);
    expect(await kubectl([...onTeam, 'cluster-info'])).toContain('https://127.0.0.1:6550');
    expect(await host.must('docker exec k3d-team-agent-0 printenv HTTPS_PROXY')).toMatch(
      /^http:\/\/ana:pa\$\$%25word-of-the-proxy@172\./,
    );
  });
});
