import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { parse, stringify } from 'yaml';
import { DAY_MS, dueAmong, readCertificates } from '../../../src/distros/k3s/certificates/dates.ts';
import { renewEntrySteps } from '../../../src/distros/k3s/certificates/entries.ts';
import { judgeCertificates, reportedExpiry } from '../../../src/distros/k3s/certificates/findings.ts';
import { isTooSoon } from '../../../src/distros/k3s/certificates/restart.ts';
import { Receipt } from '../../../src/engine/receipt.ts';

const inDays = (days: number) => new Date(Date.now() + days * DAY_MS);
const ending = (days: number, group = 'control-plane') => ({ path: `${group}.crt`, group, end: inDays(days) }) as never;

test.each([
  ['v1.28.15+k3s1', 90],
  ['v1.30.12+k3s1', 90],
  ['v1.30.13+k3s1', 120],
  ['v1.31.8+k3s1', 90],
  ['v1.31.9+k3s1', 120],
  ['v1.32.4+k3s1', 90],
  ['v1.32.5+k3s1', 120],
  ['v1.33.0+k3s1', 90],
  ['v1.33.1+k3s1', 120],
  ['v1.36.5+k3s1', 120],
  [undefined, 90],
])("on %s a server's certificate is due in its last %i days, a node's in 120, and a CA never", (version, days) => {
  const due = [ending(-1), ending(days - 0.1), ending(119, 'node')];
  expect(dueAmong([...due, ending(days + 0.1), ending(121, 'node'), ending(1, 'authority')], version)).toEqual(due);
});

test('a certificate that a restart has just issued is not renewed before half of its lifetime has passed', async () => {
  const [receipt, end] = [Receipt.unsaved(), inDays(10)];
  const afterRestart = async (daysAgo: number, until = end) => {
    const details = { at: inDays(-daysAgo).getTime(), until: until.getTime() };
    await receipt.record({ kind: 'certificate-renewal', id: 'k3s', scope: 'cluster', details });
    return isTooSoon(receipt, { end } as never);
  };
  expect(isTooSoon(receipt, { end } as never)).toBe(false);
  expect([await afterRestart(9), await afterRestart(11), await afterRestart(1, inDays(300))]).toEqual([
    true,
    false,
    false,
  ]);
});

test.each([
  [121, {}, 'pass', /slipway-renew renews them in their last 120 days/],
  [119, {}, 'warn', /119 days.*slipway renew/],
  [100, { version: 'v1.29.1+k3s1' }, 'warn', /only in their last 90 days/],
  [50, { isRunning: false }, 'warn', /slipway start/],
  [50, { obstacle: { reason: 'Edited.', fix: 'Review.' } }, 'warn', /postponed: Edited.*Review/],
  [-1, {}, 'fail', /server's certificates have expired.*slipway renew/],
  [-1, { role: 'worker', needsToken: true }, 'fail', /worker's certificates have expired.*join command/],
  [-1, { role: 'worker' }, 'fail', /slipway renew/],
])('with %i days left and %o, status gives %s', (days, change, level, words) => {
  const usual = { role: 'server', version: 'v1.34.3+k3s1', isRunning: true, timer: 'on', needsToken: false };
  const [finding, ...rest] = judgeCertificates({ ...usual, certificates: [ending(days)], ...change } as never);
  expect([finding.level, `${finding.message} ${finding.fix}`, rest]).toEqual([level, expect.stringMatching(words), []]);
});

test('a missing timer, stale gauges and a CA that expires soon each have their own warning', () => {
  const certificates = [ending(200, 'authority'), ending(300)];
  const findings = judgeCertificates({
    role: 'server',
    timer: 'missing',
    certificates,
    recorded: [inDays(20)],
  } as never);
  expect(findings.map(({ id, level }) => `${id} ${level}`)).toEqual([
    'certificates pass',
    'certificates.timer warn',
    'certificates.record warn',
    'certificates.authority warn',
  ]);
});

test.each([
  ['far off', inDays(200).toISOString(), 'True', 0, undefined],
  ['near', inDays(100).toISOString(), 'True', 0, 'warn'],
  ['past, and it went silent then', inDays(-5).toISOString(), 'Unknown', -5, 'fail'],
  ['past, and it was off before then', inDays(-5).toISOString(), 'Unknown', -90, 'fail'],
  ['past, and it is Ready', inDays(-5).toISOString(), 'True', 0, undefined],
  ['past, and it was heard from since', inDays(-50).toISOString(), 'Unknown', -2, undefined],
  ['not a date', 'soon', 'Unknown', -2, undefined],
  ['missing', undefined, 'Unknown', -2, undefined],
])("another node's date is %s", (_, date, status, heard, level) => {
  const metadata = { name: 'w', annotations: { 'slipway/certificates-expire': date } };
  const conditions = [{ type: 'Ready', status, lastHeartbeatTime: inDays(heard).toISOString() }];
  expect(reportedExpiry({ metadata, status: { conditions } } as never)?.level).toBe(level);
});

describe('with real certificates', () => {
  const dataDir = mkdtempSync(join(tmpdir(), 'slipway-certificates-'));
  afterAll(() => rmSync(dataDir, { recursive: true }));
  const script = `mkdir -p agent server/tls/kube-scheduler
    new() { openssl req -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "$@"; }
    for ca in ca other; do new -x509 -subj /CN=k3s-client-ca -days 99 -keyout $ca.key -out $ca.crt; done
    sign() { new -subj /CN=$2 -keyout $1.key | openssl x509 -req -CA $3.crt -CAkey $3.key -days $4 -out $1.crt; }
    sign old system:admin ca 1; sign new system:admin ca 9; sign forged system:admin other 1; sign viewer viewer ca 1
    cp ca.crt server/tls/client-ca.crt; cp new.crt agent/client-kubelet.crt; echo damaged >agent/serving-kubelet.crt
    cp old.crt server/tls/client-kube-proxy.crt; cp old.crt server/tls/kube-scheduler/kube-scheduler.crt`;
  execFileSync('sh', ['-ec', script], { cwd: dataDir, stdio: 'pipe' });
  const data = (name: string) => readFileSync(join(dataDir, name), 'base64');
  const pair = (cert: string, key = cert) => ({
    'client-certificate-data': data(`${cert}.crt`),
    'client-key-data': data(`${key}.key`),
  });

  test('only the files that this version of k3s renews are read, in order of expiry', async () => {
    const read = async (kubernetesVersion: string) =>
      (await readCertificates('server', { dataDir, kubernetesVersion }))
        .filter(({ path }) => path.startsWith(dataDir))
        .map(({ path }) => path.slice(dataDir.length + 1));
    const always = ['agent/client-kubelet.crt', 'server/tls/client-ca.crt'];
    expect(await read('v1.31.7+k3s1')).toEqual(always);
    expect(await read('v1.31.9+k3s1')).toEqual(['server/tls/kube-scheduler/kube-scheduler.crt', ...always]);
  });

  test.each([
    ['an earlier admin certificate is renewed', { ...pair('old'), as: 'ops' }, { ...pair('new'), as: 'ops' }],
    ['a token stays', { token: 'theirs' }],
    ["another user's certificate stays", pair('viewer')],
    ["another CA's certificate stays", pair('forged')],
    ['a certificate without its key stays', pair('old', 'viewer')],
    ['a user that was removed stays away', undefined],
  ])('in an entry, %s', async (_, held, wanted = held) => {
    const [file, admin] = [join(dataDir, 'config'), join(dataDir, 'k3s.yaml')];
    const config = (server: string, user?: object) => ({
      clusters: [{ name: 'ours', cluster: { server } }],
      users: user ? [{ name: 'ours', user }] : [],
    });
    writeFileSync(admin, stringify(config('https://127.0.0.1', pair('new')), { lineWidth: 0 }));
    writeFileSync(file, stringify(config('https://edited', held)));
    const receipt = Receipt.unsaved();
    await receipt.record({ kind: 'kubeconfig-entry', id: file, scope: 'host', details: { context: 'ours' } });
    const [step] = renewEntrySteps({ receipt, settings: { dataDir } } as never, admin);
    if ((await step.inspect({} as never)) === 'needed') await step.apply({} as never);
    expect(parse(readFileSync(file, 'utf8'))).toEqual(config('https://edited', wanted));
    expect(await step.inspect({} as never)).not.toBe('needed');
  });
});
