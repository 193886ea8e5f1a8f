import { existsSync, mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { Control } from '../../../src/fleet/control.ts';
import { prune } from '../../../src/fleet/prune.ts';
import { run, which } from '../../../src/host/exec.ts';
import { waitFor } from '../../lab/wait.ts';

const { signal } = new AbortController();
const RESTART_MS = 5_000;

/** Servers s1 to sN, of which the last is dropped from the file. Its shell is this machine's, with no real services. */
async function pruneLastOf(count: number) {
  const dataDir = mkdtempSync(join(tmpdir(), 'fleet-prune-'));
  onTestFinished(() => rmSync(dataDir, { recursive: true }));
  const [etcd, stopped] = [join(dataDir, 'server/db/etcd'), join(dataDir, 'stopped')];
  mkdirSync(etcd, { recursive: true });
  for (const name of ['systemctl', 'rc-service'])
    writeFileSync(join(dataDir, name), `#!/bin/sh\ncase "$*" in *stop*) : >'${stopped}';; esac\n`, { mode: 0o755 });

  const names = Array.from({ length: count }, (_, index) => `s${index + 1}`);
  const last = `s${count}`;
  const [nodes, members, running] = [new Set(names), new Set(names), new Set(names)];
  const hasQuorum = () => members.intersection(running).size > members.size / 2;
  let isElecting = false;
  /** At its worst: the member removes itself, and its service starts it again before the finalizer is lifted. */
  const finalize = async () => {
    members.delete(last);
    if (running.has(last)) {
      isElecting = true;
      writeFileSync(join(etcd, 'tombstone'), '');
      await waitFor(() => existsSync(stopped), { timeoutMs: RESTART_MS }).catch(() => members.add(last));
      isElecting = false;
    }
    nodes.delete(last);
  };
  const nodeOf = (name: string) => ({
    metadata: { name, labels: { 'node-role.kubernetes.io/etcd': 'true' } },
    status: { conditions: [{ type: 'Ready', status: 'True' }] },
  });
  const control = new Control({
    target: { host: 's1' },
    async exec(argv: string[]) {
      if (!hasQuorum() || isElecting) return { code: 1, stdout: '', stderr: 'etcdserver: request timed out' };
      const deletion = argv.includes('delete') && nodes.has(last) && finalize();
      if (!argv.includes('--wait=false')) await deletion;
      return { code: 0, stdout: JSON.stringify({ items: [...nodes].map(nodeOf) }), stderr: '' };
    },
  });
  const remote = {
    ssh: { run: (argv: string[]) => run(argv, { env: { PATH: `${dataDir}:${process.env.PATH}` } }) },
    async stage() {},
    inspect: async () => ({ cluster: 'ours', held: { nodeName: last, dataDir } }),
    removeK3s: async () => running.delete(last),
  };
  const activity = { signal, progress() {}, warn() {}, note() {} };
  const fleetRun = {
    fleet: { hosts: names.slice(0, -1).map((id) => ({ id })) },
    caller: { ...activity, overrides: {} },
    settings: { prune: true },
    failures: new Map(),
    lock: { take: async () => {} },
    connect: () => remote,
    attempt: (_id, step) => step.apply(activity),
  };
  const plan = { hosts: [], primary: { report: { cluster: 'ours' } } };
  const record = new Map(names.map((host) => [host, { role: 'server', ssh: { host }, labels: [], taints: [] }]));
  await prune({ run: fleetRun, plan, control, missed: [], nodes: new Map() }, record);
  return [nodes, members, running, record.keys()].map((each) => [...each].join());
}

test.runIf(which('timeout'))('of two servers, the one that is pruned does not join etcd again', async () => {
  expect(await pruneLastOf(2)).toEqual(Array(4).fill('s1'));
});

test('of three servers, the two that remain keep their quorum', async () => {
  expect(await pruneLastOf(3)).toEqual(Array(4).fill('s1,s2'));
});
