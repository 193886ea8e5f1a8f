import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { parseHistory } from '../../../src/backup/history.ts';
import { overdueAfter, parseCalendar } from '../../../src/backup/schedule/calendar.ts';
import { judgeBackups } from '../../../src/backup/schedule/outcome.ts';
import { collectCredentials, parseSchedule, withCopies } from '../../../src/backup/schedule/saved.ts';
import { redact } from '../../../src/engine/redact.ts';
import { metricsFile } from '../../../src/host/metrics.ts';
import { fleetOf } from '../fleet/simulated.ts';

const HOUR = 3_600_000;
const fixture = (name: string) => readFileSync(`test/fixtures/schedule/${name}.json`, 'utf8');

test("the times of a schedule are read in UTC, whatever the host's time zone", () => {
  // From systemd 257 in Europe/Berlin.
  const output = `  Original form: 2027-01-01,02 03:00 UTC
Normalized form: 2027-01-01,02 03:00:00 UTC
    Next elapse: Fri 2027-01-01 04:00:00 CET
       (in UTC): Fri 2027-01-01 03:00:00 UTC
       From now: 2 days left
   Iteration #2: Sat 2027-01-02 04:00:00 CET
       (in UTC): Sat 2027-01-02 03:00:00 UTC
       From now: 3 days left
`;
  const next = [Date.parse('2027-01-01T03:00Z'), Date.parse('2027-01-02T03:00Z')];
  expect(parseCalendar(output)).toEqual({ normalized: '2027-01-01,02 03:00:00 UTC', next });
  expect(parseCalendar('Normalized form: Fri 2021-01-01 00:00:00 UTC\n    Next elapse: never\n').next).toEqual([]);
});

test.for([
  ['every 10 seconds', 10_000, 60_000],
  ['hourly', HOUR, HOUR / 2],
  ['weekly', 168 * HOUR, 6 * HOUR],
] as const)('a backup that is due %s has time to finish before it is overdue', ([, interval, grace]) => {
  expect(overdueAfter({ normalized: '', next: [5, 5 + interval] }, 0, 1_000)).toBe(5 + grace + 2_000);
});

test('status shows the age, warns of a failure, and fails only for an overdue schedule', () => {
  const history = parseHistory(fixture('last-backup-1'));
  const levels = (...args: Parameters<typeof judgeBackups>) =>
    judgeBackups(...args).map(({ id, level }) => `${level} ${id}`);
  const daily = { when: 'daily', isOn: true };
  expect(levels(history, daily, history.overdueAt)).toEqual(['pass backup.age', 'warn backup.failed']);
  expect(judgeBackups(history, daily, history.overdueAt + 1)[0]).toMatchObject({
    level: 'fail',
    message: expect.stringContaining('30 hours ago'),
  });
  expect(levels({ ...history, failure: undefined }, undefined, history.overdueAt + 1)).toEqual(['pass backup.age']);
  expect(levels({ overdueAt: 1 }, { ...daily, isOn: false }, 2)).toEqual(['fail backup.age', 'warn backup.timer']);
  expect(levels(parseHistory(fixture('last-backup-1').slice(0, 50)), undefined, 0)).toEqual(['skip backup.age']);
});

test('a schedule of format 1 is read completely, and a damaged or newer one is reported as such', () => {
  const text = fixture('format-1');
  const schedule = parseSchedule(text);
  expect(schedule).toEqual(JSON.parse(text));
  const { repository, settings } = withCopies(schedule, (name) => `/copies/${name}`);
  expect([settings, repository.variables.RESTIC_CACERT]).toEqual([
    { sftpKey: '/copies/sftpKey' },
    '/copies/RESTIC_CACERT',
  ]);
  expect(redact(schedule.variables.RESTIC_PASSWORD)).toBe('[redacted]');
  for (const [changed, code] of [
    [text.slice(0, 90), 'schedule-damaged'],
    [text.replace('"keep": 7', '"keep": 0'), 'schedule-damaged'],
    [text.replace('sftpKey', '../key'), 'schedule-damaged'],
    [text.replace('"format": 1', '"format": 2'), 'schedule-too-new'],
  ])
    expect(() => parseSchedule(changed)).toThrow(expect.objectContaining({ code }));
});

test('each credential file of the repository is copied, except a token that its issuer rotates', () => {
  const directory = mkdtempSync(join(tmpdir(), 'schedule-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  const file = join(directory, 'file');
  writeFileSync(file, '\uFEFFone\r\ntwo\r\n');
  const variables = { AWS_REGION: 'eu', AWS_WEB_IDENTITY_TOKEN_FILE: file };
  expect(collectCredentials({ ...variables, AWS_SHARED_CREDENTIALS_FILE: file }, { sftpKey: file })).toEqual({
    variables,
    files: { AWS_SHARED_CREDENTIALS_FILE: 'one\ntwo\n', sftpKey: 'one\ntwo\n' },
  });
});

test("a fleet file's backup is read as people save it, and refused with its cause", () => {
  const backupOf = (text: string) => fleetOf(`servers: [a]\r\nBackup: ${text}\r\n`).backup;
  expect(backupOf('{Schedule: " Daily", repository: "S3:https://s3/b", Keep: 7, password_file: /p}')).toEqual({
    schedule: 'daily',
    repository: 's3:https://s3/b',
    keep: 7,
    passwordFile: '/p',
  });
  expect(backupOf('{schedule: off}')).toEqual({ schedule: 'off' });
  for (const [text, cause] of [
    ['{repository: /srv/b}', /has no schedule/],
    ['{schedule: daily}', /has no repository/],
    ['{schedule: daily, repository: backups}', /absolute path on the hosts/],
    ['{schedule: daily, repository: /b, keep: 0}', /keep is "0"/],
    [
      '{schedule: daily, repository: /b, password: hunter22}',
      /password is not a valid key here. Did you mean password-file/,
    ],
  ] as const)
    expect(() => backupOf(text)).toThrow(cause);
});

test('a label of a metric stays text, and a gauge with no value is left out', () => {
  const gauges = [
    { name: 'slipway_a', help: 'A.', value: 1, labels: { name: 'x"\\\n' } },
    { name: 'slipway_b', help: 'B.', value: undefined },
  ];
  expect(Object.values(metricsFile('test', gauges))).toEqual([
    '# HELP slipway_a A.\n# TYPE slipway_a gauge\nslipway_a{name="x\\"\\\\\\n"} 1\n',
  ]);
});
