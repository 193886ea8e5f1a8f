// Each way of losing PipeOps, met by all four forms of the agent at once. Only `status` runs in between.
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { fullRun, type Host, useLab, waitFor } from '../lab/index.ts';
import { releasedSlipway } from '../lab/released.ts';
import { addresses } from '../lab/services/addresses.ts';
import { expectStatus, hostOfEachForm, identities, statusFinding } from './support/agents.ts';
import { changed, slipwayJson, succeed } from './support/slipway.ts';

const inNamespace = (host: Host, ...args: string[]) => host.kubectl(['-n', 'pipeops-system', ...args]);

/** An install can end before the supervisor has seen the registration and read the cluster ID. */
async function untilSupervised(hosts: Host[]) {
  for (const host of hosts.slice(0, 2)) {
    const log = () => inNamespace(host, 'logs', 'deployment/pipeops-agent');
    await waitFor(async () => (await log()).includes('"supervisor":"registered"'));
    await inNamespace(host, 'wait', '--for=condition=Ready', 'pod', '--all', '--timeout=200s');
  }
}

describe('the agent recovers by itself, as the same cluster', () => {
  let hosts: Host[];
  let before: Record<string, string[]>;
  const lab = useLab(async (lab) => {
    hosts = await hostOfEachForm(lab);
    before = await identities(lab);
    await untilSupervised(hosts);
  });
  const expectBack = async () => {
    expect(await identities(lab)).toEqual(before);
    await expectStatus(hosts, 'pass', /is registered/);
  };

  test('after a power cut, although DNS recovers later than the host', async () => {
    await lab.dns.setDown(true);
    await Promise.all(hosts.map((host) => host.stop()));
    await lab.pipeops.dropLinks();
    await Promise.all(hosts.map((host) => host.start()));
    await expectStatus(hosts, 'fail', /cannot reach the PipeOps API.*no such host/s);
    await lab.dns.setDown(false);
    await expectBack();
  });

  test('after its token was revoked for a while, during which no pod is Ready', async () => {
    await lab.pipeops.setTokens([]);
    await lab.pipeops.dropLinks();
    await expectStatus(hosts, 'fail', /no longer accepts the token.*status 401/s);
    for (const host of hosts.slice(0, 2))
      await inNamespace(host, 'wait', '--for=condition=Ready=false', 'pod', '--all', '--timeout=200s');
    await lab.pipeops.setTokens([lab.settings.PIPEOPS_TOKEN]);
    await expectBack();
  });

  test('after the gateway was unreachable, also when that makes the agent exit', async () => {
    await lab.dns.set('gateway.lab.test', addresses.dns);
    await lab.pipeops.dropLinks();
    await expectStatus(hosts, 'fail', /cannot reach the PipeOps gateway/);
    const { error } = await slipwayJson(hosts[0], ['install']);
    expect(error).toMatchObject({ code: 'agent-gateway-unreachable', evidence: expect.stringContaining('refused') });
    await lab.dns.set('gateway.lab.test', addresses.gateway);
    await expectBack();
  });

  test.runIf(fullRun)('after a temporary 403, whose cause is reported even at log level error', async () => {
    await Promise.all(hosts.map((host) => succeed(host, ['install', '--log-level', 'error'])));
    await untilSupervised(hosts);
    await lab.pipeops.setMode('forbidden');
    await lab.pipeops.dropLinks();
    await expectStatus(hosts, 'fail', /no longer accepts the token.*status 403/s);
    await lab.pipeops.setMode('normal');
    await expectBack();
  });

  test.runIf(fullRun)('after a long DNS outage, with increasing pauses between restarts', async () => {
    await lab.dns.setDown(true);
    await lab.pipeops.dropLinks();
    const pauses = async () =>
      [...(await hosts[3].must('journalctl -u pipeops-agent -o cat')).matchAll(/again in (\d+) s/g)].map(([, s]) => +s);
    await waitFor(async () => (await pauses()).at(-1) === 45);
    expect((await pauses()).slice(-6)).toEqual([2, 4, 8, 16, 32, 45]);
    await expectStatus(hosts, 'fail', /cannot reach the PipeOps API/);
    await lab.dns.setDown(false);
    await expectBack();
  });

  test.runIf(fullRun)(
    'a cluster that PipeOps has deleted registers again, and its old ID is reported and kept',
    async () => {
      const [host, [, old]] = [hosts[0], before.manifest];
      await lab.pipeops.deleteCluster(old);
      await inNamespace(host, 'delete', 'pods', '--all');
      const [, fresh] = (await identities(lab)).manifest;
      expect(fresh).not.toBe(old);
      const change = `changed from ${old} to ${fresh}`;
      await waitFor(async () => (await statusFinding(host, 'agent.identity'))?.message.includes(change));
      expect((await succeed(host, ['install'])).stderr.replace(/\s+/g, ' ')).toContain(change);
      expect(await statusFinding(host, 'agent.identity')).toMatchObject({
        level: 'pass',
        message: expect.stringContaining(old),
      });
      expect(changed(await succeed(host, ['install']))).toEqual([]);
    },
  );
});

describe.runIf(fullRun)('what the first release installed', () => {
  const lab = useLab();

  test('gets the supervisor at its next install or upgrade, and keeps even a cluster ID that a 403 deleted', async () => {
    const program = await readFile(join(await releasedSlipway(), 'dist/slipway'));
    const hosts = await hostOfEachForm(lab, async (host) => {
      await host.write('/srv/slipway', program, { mode: 0o755 });
      // It could take the agent's binary only from a release, and this is the last that has one.
      return ['/srv/slipway', 'install', ...(host.name === 'binary' ? ['--agent-release', 'v0.0.55'] : [])];
    });
    const before = await identities(lab);
    const cutOff = async () => {
      await lab.pipeops.setMode('forbidden');
      await lab.pipeops.dropLinks();
      await expectStatus(hosts, 'fail', /no longer accepts the token/);
      await lab.pipeops.setMode('normal');
    };
    await cutOff();
    for (const host of hosts) expect((await statusFinding(host, 'agent.supervisor')).level).toBe('warn');

    await Promise.all(hosts.map((host, n) => succeed(host, n % 2 ? ['upgrade', '--no-backup'] : ['install'])));
    expect(await identities(lab)).toEqual(before);
    await untilSupervised(hosts);
    await cutOff();
    expect(await identities(lab)).toEqual(before);
  });
});

describe.runIf(fullRun)('a pod that starts before it can reach the API', () => {
  const lab = useLab();

  test('registers as the same cluster', async () => {
    const host = await lab.host('server');
    await succeed(host, ['install']);
    const earlier = await lab.pipeops.registrations();
    const rule = 'INPUT -s 10.42.0.0/16 -p tcp --syn --dport 6443 -j REJECT';
    await host.must(`iptables -I ${rule}`);
    await inNamespace(host, 'delete', 'pod', '--all');
    const address = await waitFor(() => inNamespace(host, 'get', 'pod', '-o', 'jsonpath={.items[0].status.podIP}'));
    await host.must(`iptables -I INPUT -s ${address} -p tcp --syn --dport 6443 -m comment --comment tries`);
    const tries = async () => Number.parseInt(await host.must('iptables -nvxL INPUT | grep tries'), 10);
    const registration = async () => (await lab.pipeops.registrations())[earlier.length];
    await waitFor(async () => (await tries()) >= 8 || registration());
    await host.must(`iptables -D ${rule}`);
    const again = await waitFor(registration);
    expect(again.cluster_id).toBe(earlier[0].cluster_id);
  });
});
