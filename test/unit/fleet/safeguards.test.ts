import { describe, expect, test } from 'vitest';
import { saverFindings } from '../../../src/actions/fleet-reset.ts';
import { applyServers } from '../../../src/fleet/apply.ts';
import { unknownMissed, vouchForNode } from '../../../src/fleet/prune.ts';

const server = (id: string, report = {}) => {
  const full = { cluster: 'ours', running: true, hasK3s: true, hasKept: false, ...report };
  return { host: { id, role: 'server' }, report: full, isMember: !!full.cluster };
};
const FRESH = { cluster: undefined, running: false, hasK3s: false };

describe('further servers', () => {
  async function apply(servers, { missed = false, failing = '' }) {
    const touched: string[] = [];
    const stoppedAt = await applyServers(servers, missed, async ({ host }) => {
      touched.push(host.id);
      return host.id !== failing;
    });
    return { touched, stoppedAt };
  }

  test('stop at a member that fails, but not at one that fails to join', async () => {
    const servers = [server('new', FRESH), server('s2'), server('s3')];
    expect(await apply(servers, { failing: 's2' })).toEqual({ touched: ['new', 's2'], stoppedAt: 's2' });
    expect(await apply(servers, { failing: 'new' })).toEqual({ touched: ['new', 's2', 's3'] });
  });

  test('a stopped member must recover before a running one is changed', async () => {
    const servers = [server('s2'), server('s3', { running: false })];
    expect(await apply(servers, { failing: 's3' })).toEqual({ touched: ['s3'], stoppedAt: 's3' });
  });

  test('no running member is changed while a server is unreachable', async () => {
    const servers = [server('s2'), server('s3', { running: false })];
    expect(await apply(servers, { missed: true })).toEqual({ touched: ['s3'] });
  });
});

test('an unreachable host blocks pruning only if it is not on record', () => {
  const record = new Map([['w1', { ssh: { host: '10.0.0.21' } }]]);
  const missed = ['10.0.0.21', '10.0.0.221'].map((id) => ({ host: { id } }));
  expect(unknownMissed(missed, record)).toEqual(['10.0.0.221']);
});

describe('a host that is to be pruned gets the sudo password', () => {
  const node = { status: { addresses: [{ type: 'InternalIP', address: '10.0.0.21' }] } };
  const vouch = (address: string, { answer = undefined, skipCheck = [] } = {}) => {
    const prompts = answer === undefined ? undefined : { yesOrNo: async () => answer };
    return vouchForNode({ prompts, settings: { skipCheck, yes: true } }, { name: 'w1', node, login: 'w1', address });
  };

  test("at its Node's address, or once it is confirmed", async () => {
    await expect(vouch('10.0.0.21')).resolves.toBeUndefined();
    await expect(vouch('w1.example.com', { answer: true })).resolves.toBeUndefined();
    await expect(vouch('w1.example.com', { skipCheck: ['fleet.prune-host'] })).resolves.toBeUndefined();
  });

  test('and not otherwise, even with --yes', async () => {
    await expect(vouch('192.0.2.9')).rejects.toMatchObject({ code: 'ssh-host-unconfirmed' });
    await expect(vouch('192.0.2.9', { answer: false })).rejects.toMatchObject({ code: 'ssh-host-unconfirmed' });
  });
});

describe('reset --keep-data', () => {
  const check = (reached, ...answering: string[]) =>
    saverFindings(reached[0].host, reached, async ({ host }) => answering.includes(host.id));
  const refusal = (why: string, fix: string) => [
    { level: 'fail', message: expect.stringContaining(why), fix: expect.stringContaining(fix) },
  ];

  test('requires a first server whose API responds, and suggests one that does', async () => {
    expect(await check([server('s1'), server('s2')], 's1', 's2')).toEqual([]);
    expect(await check([server('s1')])).toMatchObject(refusal('API is unreachable', 'Recover that server'));
    const pruned = server('s1', { ...FRESH, hasKept: true });
    expect(await check([pruned, server('s2')], 's2')).toMatchObject(refusal('not a member', 'List s2 first'));
  });

  test('can be finished once the PVCs are saved, and repeated when nothing is left', async () => {
    expect(await check([server('s1', { ...FRESH, hasKept: true }), server('s2')])).toEqual([]);
    expect(await check([server('s1', FRESH)])).toEqual([]);
  });
});
