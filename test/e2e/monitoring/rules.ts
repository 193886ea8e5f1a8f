// promtool's tests of Slipway's rules. Its clock starts at 0, and each series has one sample a minute.
import { expect } from 'vitest';
import type { Host } from '../../lab/index.ts';

const DAY = 86_400;
const AGENT = 'kube_deployment_status_replicas_available{namespace="pipeops-system",deployment="pipeops-agent"}';
const onWeb = (metric: string, labels = '') => `${metric}{instance="web"${labels}}`;
const SUCCESS = onWeb('slipway_backup_last_success_timestamp_seconds');
const FAILURE = onWeb('slipway_backup_last_failure_timestamp_seconds');
const OVERDUE = onWeb('slipway_backup_overdue_timestamp_seconds');
const certificate = (name: string) => onWeb('slipway_certificate_expiry_timestamp_seconds', `,certificate="${name}"`);
const renewal = (name: string) => `certmanager_certificate_renewal_timestamp_seconds{namespace="shop",name="${name}"}`;

function disk(mountpoint: string, device: string, fstype: string, percentFree: number, readOnly = 0) {
  const labels = `,mountpoint="${mountpoint}",device="${device}",fstype="${fstype}"`;
  return {
    [onWeb('node_filesystem_avail_bytes', labels)]: percentFree,
    [onWeb('node_filesystem_size_bytes', labels)]: 100,
    [onWeb('node_filesystem_readonly', labels)]: readOnly,
  };
}

const HEALTHY = {
  [AGENT]: 1,
  [SUCCESS]: 200,
  [FAILURE]: 100,
  [OVERDUE]: 2 * DAY,
  // An older k3s has not renewed these yet.
  [certificate('serving')]: 89 * DAY,
  [certificate('client')]: 89 * DAY,
  [renewal('web')]: 60 * DAY,
  [renewal('never-issued')]: 0,
  ...disk('/', '/dev/sda1', 'ext4', 15),
  ...disk('/run/lock', 'tmpfs', 'tmpfs', 0),
  ...disk('/snap/core', '/dev/loop0', 'squashfs', 0, 1),
};

/** What differs from a healthy cluster, and the one alert that must then fire, by its labels. */
const CASES: [name: string, changes: object, firing?: string, minutes?: number][] = [
  ['a healthy cluster', {}],
  ['a healthy cluster a day later', {}, undefined, 1470],
  ['no backups', { [SUCCESS]: undefined, [FAILURE]: undefined, [OVERDUE]: undefined }],
  ['an agent that restarts', { [AGENT]: '1x24 0x5 1x5' }],
  ['a failed backup', { [FAILURE]: 300 }, 'alertname="SlipwayBackupFailed",severity="warning",instance="web"'],
  [
    'a failed first backup',
    { [SUCCESS]: undefined },
    'alertname="SlipwayBackupFailed",severity="warning",instance="web"',
  ],
  [
    'a backup that lacks a volume',
    { [onWeb('slipway_backup_missing_volumes')]: 1 },
    'alertname="SlipwayBackupIncomplete",severity="warning",instance="web"',
  ],
  ['an overdue backup', { [OVERDUE]: 600 }, 'alertname="SlipwayBackupOverdue",severity="critical",instance="web"'],
  [
    'expiring certificates',
    { [certificate('serving')]: 29 * DAY, [certificate('client')]: 1 },
    'alertname="SlipwayCertificateExpiring",severity="critical",instance="web"',
  ],
  [
    'a late renewal',
    { [renewal('web')]: 1 },
    'alertname="SlipwayCertificateNotRenewed",severity="warning",namespace="shop",name="web"',
    1470,
  ],
  [
    'a full disk that is mounted twice',
    { ...disk('/', '/dev/sda1', 'ext4', 8), ...disk('/srv', '/dev/sda1', 'ext4', 8) },
    'alertname="SlipwayDiskAlmostFull",severity="critical",instance="web",device="/dev/sda1"',
  ],
  ['an unregistered agent', { [AGENT]: 0 }, 'alertname="SlipwayAgentNotRegistered",severity="critical"'],
  ['an agent that is gone', { [AGENT]: '1x10 stale' }, 'alertname="SlipwayAgentNotRegistered",severity="critical"'],
];

export async function testRules(host: Host, groups: object[]) {
  const tests = CASES.map(([name, changes, firing, minutes = 30]) => ({
    name,
    interval: '1m',
    input_series: Object.entries({ ...HEALTHY, ...changes })
      .filter(([, value]) => value !== undefined)
      .map(([series, value]) => ({ series, values: typeof value === 'number' ? `${value}x${minutes}` : value })),
    promql_expr_test: [
      {
        expr: 'ALERTS{alertstate="firing"}',
        eval_time: `${minutes}m`,
        exp_samples: firing ? [{ labels: `ALERTS{alertstate="firing",${firing}}`, value: 1 }] : [],
      },
    ],
  }));
  await host.write('/tmp/rules.yml', JSON.stringify({ groups }));
  await host.write('/tmp/tests.yml', JSON.stringify({ rule_files: ['rules.yml'], evaluation_interval: '1m', tests }));
  const { code, stdout, stderr } = await host.run(
    'promtool check rules /tmp/rules.yml && promtool test rules /tmp/tests.yml',
  );
  expect(code, stdout + stderr).toBe(0);
}
