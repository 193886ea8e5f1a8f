// SIGKILL inside steps. By default one host is killed in each step in turn, and one seeded step is followed by an
// uninstall; a full run follows every step with one.
import { describe, expect } from 'vitest';
import { fullRun, type Host, quote, useLab, waitFor } from '../lab/index.ts';
import { changed, hostState, slipwayJson, succeed } from './support/slipway.ts';
import { useSteps } from './support/steps.ts';
import { workspace } from './support/volumes.ts';

const SEED = Number(process.env.SLIPWAY_TEST_SEED ?? 1);
const RECEIPT = '/var/lib/slipway/receipts/k3s.json';
const REMOVE_ALL = ['uninstall', '--force', '--uninstall-k3s'];
/** Only the run that installs k3s has these steps, so a series of kills would not meet them all. */
const PREFETCH = ['agent.prefetch', 'cluster.prefetch'];

let host: Host;
let before: string;
const lab = useLab(async (lab) => {
  host = await lab.host('server');
  before = await hostState(host);
});

/** Kills Slipway in the first step that it starts and that is not in `spared`. Returns that step, or else nothing. */
async function killInNextStep(args: string[], spared: string[]) {
  // The killer reads the log inside the host: from out here, a short step would be over before the signal came.
  const script = `${[host.slipwayPath, ...args, '--verbose'].map(quote).join(' ')} 2>/run/steps >/dev/null & pid=$!
    while read -r line; do
      echo "$line" >&2
      [[ -z $killed && $line =~ ^step\\ (.*):\\ started$ && " ${spared.join(' ')} " != *" \${BASH_REMATCH[1]} "* ]] || continue
      killed=\${BASH_REMATCH[1]}
      for _ in {1..300}; do read -rd '' text 2>/dev/null <${RECEIPT} || :; [[ $text == *"\\"$killed\\""* ]] && break; done
      kill -KILL $pid && echo $killed
    done </run/steps
    wait $pid || [[ $killed ]]`;
  await host.must('rm -f /run/steps; mkfifo /run/steps');
  return (await host.must(script, { env: lab.settings })).trim();
}

async function killInEveryStep(args: string[]) {
  const killed: string[] = [];
  const killInNext = () => killInNextStep(args, [...killed, ...PREFETCH]);
  for (let step = await killInNext(); step; step = await killInNext()) killed.push(step);
  return killed;
}

let installSteps: string[];
let digest: string;

const test = useSteps();

test.step('an install that is killed in each step in turn converges', async () => {
  installSteps = [...(await killInEveryStep(['install'])), ...PREFETCH];
  const slow = ['k3s.download', 'k3s.config', 'k3s.install', 'cluster.start', 'agent.deploy', 'agent.verify'];
  expect(installSteps).toEqual(expect.arrayContaining(slow));
  expect(await lab.pipeops.connected()).toHaveLength(1);
  expect(changed(await succeed(host, ['install']))).toEqual([]);
  expect(JSON.parse(await host.read(RECEIPT)).unfinished).toEqual([]);
  digest = await workspace(host, 'shop').fill('orders');
});

test('an API server that stops is reported, and the same command continues once it is running again', async () => {
  await host.kubectl(['taint', 'node', 'server', 'node.cloudprovider.kubernetes.io/uninitialized=1:NoSchedule']);
  const running = host.spawnSlipway(['install', '--log-level', 'debug', '--json']);
  await running.waitForText('Wait for the agent to register');
  await host.must('systemctl stop k3s');
  expect(JSON.parse((await running.done).stdout).error).toMatchObject({ code: 'cluster-unreachable' });
  await host.must('systemctl start k3s');
  await waitFor(() => host.kubectl(['taint', 'node', 'server', 'node.cloudprovider.kubernetes.io/uninitialized-']));
  await succeed(host, ['install', '--log-level', 'debug']);
});

test.step('a full disk is named, and nothing is deleted before the data is safe', async () => {
  await host.must(`mkdir /var/lib/slipway/kept && mount -t tmpfs -o size=4k full /var/lib/slipway/kept
    head -c 4096 /dev/zero >/var/lib/slipway/kept/filler`);
  const result = await slipwayJson(host, [...REMOVE_ALL, '--keep-data']);
  await host.must('umount /var/lib/slipway/kept');
  expect(result).toMatchObject({ code: 3, error: { code: 'disk-full' } });
  expect(await workspace(host, 'shop').read('orders')).toBe(digest);
});

test.step('the data and the identity survive a kill in each step of --keep-data and of the next install', async () => {
  const [{ cluster_id }] = await lab.pipeops.registrations();
  expect(await killInEveryStep([...REMOVE_ALL, '--keep-data'])).toEqual(
    expect.arrayContaining(['data.save', 'cluster.stop', 'cluster.delete']),
  );
  expect(
    await killInNextStep(
      ['install'],
      installSteps.concat(
        'cluster.api',
        'cluster.ready',
        'cluster.kubeconfig',
        'settings.remember',
        'timer.slipway-renew',
        'certificates.record',
      ),
    ),
  ).toBe('data.reattach');
  await succeed(host, ['install']);
  expect(await workspace(host, 'shop').read('orders')).toBe(digest);
  expect(await lab.pipeops.connected()).toMatchObject([{ cluster_id }]);
});

test.step('an uninstall of the agent that is killed in each step converges', async () => {
  expect(await killInEveryStep(['uninstall', '--force'])).toEqual(
    expect.arrayContaining(['remove.agent', 'remove.data']),
  );
  expect(await host.kubectl(['get', 'namespaces,clusterroles,clusterrolebindings', '-o', 'name'])).not.toContain(
    'pipeops',
  );
});

test.step('a full uninstall that is killed in each step leaves the host as it was', async () => {
  expect(await killInEveryStep(REMOVE_ALL)).toEqual(
    expect.arrayContaining(['cluster.stop', 'cluster.delete', 'data.erase']),
  );
  expect(await hostState(host)).toBe(before);
});

describe('uninstall cleans up after a killed install', () => {
  test(fullRun ? 'in every step' : `in the step that seed ${SEED} picks`, { timeout: 1_800_000 }, async () => {
    const picked = fullRun ? installSteps : [installSteps[(SEED * 7 + 2) % installSteps.length]];
    for (const step of picked) {
      await killInNextStep(
        ['install'],
        installSteps.filter((other) => other !== step),
      );
      await succeed(host, REMOVE_ALL);
      expect(await hostState(host), `killed in ${step}`).toBe(before);
    }
  });
});

test('Ctrl-C also stops child processes, and SIGKILL leaves no orphan', async () => {
  // A systemctl that never returns holds the run inside k3s's install script.
  await host.write('/usr/local/sbin/systemctl', '#!/bin/sh\n[ "$1" = show ] || exec tail -f /dev/null\n', {
    mode: 0o755,
  });
  const children = async () => (await host.run(['pgrep', '-x', 'tail'])).stdout;
  for (const [signal, code] of [
    ['SIGINT', 130],
    ['SIGKILL', 137],
  ] as const) {
    const running = host.spawnSlipway(['install']);
    await waitFor(children);
    await running.signal(signal);
    expect((await running.done).code).toBe(code);
    await waitFor(async () => !(await children()));
  }
});
