import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, test } from 'vitest';
import { settingsOf } from '../../../src/cli/command.ts';
import { parseArguments } from '../../../src/cli/parse.ts';
import { readOverrides, resolveSettings, toRemember } from '../../../src/settings/resolve.ts';

const directory = mkdtempSync(join(tmpdir(), 'slipway-test-'));
afterAll(() => rmSync(directory, { recursive: true }));
function file(content: string | Buffer) {
  const path = join(directory, crypto.randomUUID());
  writeFileSync(path, content);
  return path;
}

async function settingsFor(argv: string[], env = {}, remembered = {}) {
  const { command, flags } = parseArguments(argv);
  return resolveSettings(await readOverrides(settingsOf(command), flags, env), remembered);
}
const refusal = (argv: string[], env = {}) =>
  settingsFor(argv, env).then(
    () => expect.unreachable(),
    (error) => {
      expect(error.exitCode).toBe(64);
      return `${error.message} ${error.fix}`;
    },
  );

describe('where a setting comes from', () => {
  test('flag, then variable, then config file, then the last run, then the default', async () => {
    const config = ['--config', file('cluster-name: file\n')];
    const [env, last] = [{ CLUSTER_NAME: 'variable' }, { clusterName: 'last' }];
    const all = await Promise.all([
      settingsFor([...config, '--cluster-name', 'flag'], env, last),
      settingsFor(config, env, last),
      settingsFor(config, { CLUSTER_NAME: ' ' }, last),
      settingsFor([], {}, last),
      settingsFor(['--unset', 'cluster-name'], {}, last),
    ]);
    expect(all.map(({ clusterName }) => clusterName)).toEqual(['flag', 'variable', 'file', 'last', 'default-cluster']);
  });

  test('no secret, and nothing that skips a question, is remembered', async () => {
    const given = await settingsFor(['uninstall', '-fdk', '--yes']);
    const stored = JSON.stringify(toRemember({ ...given, token: 'hunter22', joinToken: 'hunter22' }, 'host'));
    expect(stored).not.toMatch(/hunter22|force|yes|keepData|uninstall/);
    expect(resolveSettings({}, { force: true, keepData: true })).toMatchObject({ force: false, keepData: false });
  });

  test("the scripts' variables keep their meaning", async () => {
    expect(await settingsFor([], { USE_EXISTING_CLUSTER: 'true', AGENT_TOKEN: 'old-name' })).toMatchObject({
      clusterType: 'existing',
      token: 'old-name',
    });
    expect(await settingsFor([], { AUTO_DETECT: 'false' })).toMatchObject({ clusterType: 'k3s' });
    expect(await settingsFor(['uninstall'], { UNINSTALL_K3S: 'true', NAMESPACE: 'x' })).toMatchObject({
      uninstallCluster: true,
      namespace: 'x',
    });
    expect((await settingsFor([], { ENVIRONMENT: 'qa-7' })).environment).toBeUndefined();
    expect(await refusal([], { CLUSTER_TYPE: 'talos' })).toContain('--cluster-type existing');
  });
});

describe('values as people type them', () => {
  test.each([
    [{ CLUSTER_TYPE: ' K3S\r' }, { clusterType: 'k3s' }],
    [{ CLUSTER_TYPE: '"Kind"' }, { clusterType: 'kind' }],
    [
      { INSTALL_MONITORING: 'True', ENABLE_INGRESS_SYNC: 'yes', PIPEOPS_AUTO_INSTALL_COMPONENTS: '1' },
      { monitoring: true, ingressSync: true, autoInstall: true },
    ],
    [{ PIPEOPS_TOKEN: "'abc123xyz'\n" }, { token: 'abc123xyz' }],
    [{ PIPEOPS_API_URL: 'HTTPS://API.example.com/' }, { apiUrl: 'https://api.example.com' }],
    [{ K3S_VERSION: '1.34.3-k3s1' }, { k3sVersion: 'v1.34.3+k3s1' }],
  ])('%j', async (env, expected) => {
    expect(await settingsFor([], env)).toMatchObject(expected);
  });

  test('a config file with a BOM, CRLF, other key styles and a version that looks like a number', async () => {
    const text =
      '\uFEFFkubernetes-version: 1.30\r\nclusterType: K3D\r\nINSTALL_MONITORING: no\r\ntimeout: 1m30s\r\nmirror:\r\n\r\n\r\n';
    expect(await settingsFor(['--config', file(text)])).toMatchObject({
      kubernetesVersion: 'v1.30',
      clusterType: 'k3d',
      monitoring: false,
      timeout: 90_000,
      mirror: undefined,
    });
  });
});

describe('bad input names its cause', () => {
  test('a misspelt command, flag, value or key suggests the right one', async () => {
    expect(await refusal(['unistall'])).toContain('Did you mean uninstall?');
    expect(await refusal(['--cluster-nmae', 'x'])).toContain('Did you mean --cluster-name?');
    expect(await refusal(['--cluster-type', 'minicube'])).toContain('Did you mean minikube?');
    expect(await refusal(['--config', file('\nclustr-name: x\n')])).toMatch(
      /line 2: clustr-name is not a setting. Did you mean cluster-name\?/,
    );
  });

  test('a secret is not echoed, wherever it was misplaced', async () => {
    for (const argv of [
      ['--token=hunter22'],
      ['--tokn=hunter22'],
      ['-token=hunter22'],
      ['—token=hunter22'],
      ['PIPEOPS_TOKEN=hunter22', 'install'],
      ['--config', file('token: hunter22\n')],
      ['--config', file('a: "hunter22\nb: [')],
    ]) {
      expect(await refusal(argv)).not.toContain('hunter22');
    }
    expect(await refusal([], { PIPEOPS_TOKEN: 'hunter 22' })).toMatch(/^PIPEOPS_TOKEN must be one word/);
  });

  test('a file that is missing, not UTF-8, too large or full of aliases', async () => {
    expect(await refusal(['--token-file', join(directory, 'none')])).toContain('does not exist');
    expect(await refusal(['--config', file(Buffer.from('\uFEFFyes: true', 'utf16le'))])).toContain(
      'Save it again as UTF-8',
    );
    expect(await refusal(['--config', file('#'.repeat(1_000_001))])).toContain('limit of 1 MB');
    expect(await refusal(['--config', '/dev/zero'])).toContain('limit of 1 MB');
    const bomb = Array.from({ length: 12 }, (_, n) => `k${n}: &k${n} [${n ? Array(9).fill(`*k${n - 1}`) : 'x'}]`);
    expect(await refusal(['--config', file(bomb.join('\n'))])).toContain('limit of 100 YAML aliases');
  });
});
