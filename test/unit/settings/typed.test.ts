import { expect, test } from 'vitest';
import { settingsOf } from '../../../src/cli/command.ts';
import { parseArguments } from '../../../src/cli/parse.ts';
import { readOverrides } from '../../../src/settings/resolve.ts';

async function given(line: string, env = {}) {
  const { command, flags } = parseArguments(line.split(' '));
  return readOverrides(settingsOf(command), flags, env);
}

test.each([
  ['--monitoring=False --ingress-sync=yes --no-vpa=1', { monitoring: false, ingressSync: true, vpa: false }],
  ['--no-monitoring=false', { monitoring: true }],
  ['uninstall --force --keep-data\r', { force: true, keepData: true }],
  ['uninstall -fdk \r', { force: true, keepData: true, uninstallK3s: true }],
  ['--cluster-name=--odd --cluster-type Kind', { clusterName: '--odd', clusterType: 'kind' }],
])('%j is understood', async (line, expected) => {
  expect(await given(line)).toEqual(expected);
});

test.each([
  ['--cluster-name --dry-run', {}, '--cluster-name has no value: a flag follows it.'],
  ['uninstall --context -d', {}, '--context has no value'],
  ['uninstall -keep-data', {}, 'Write --keep-data, with two plain hyphens.'],
  ['—dry-run', {}, 'Write --dry-run, with two plain hyphens.'],
  ['--monitoring false', {}, 'Write --monitoring or --no-monitoring.'],
  ['uninstall --keep-data=', {}, '--keep-data is empty.'],
  ['--monitoring=maybe', {}, 'must be true or false'],
  ['--kubeconfig x status', {}, 'The command status must come before the flags.'],
  ['--cluster-type knd', {}, 'Did you mean k3d or kind?'],
  ['STATUS', {}, 'Did you mean status?'],
  ['join', {}, 'Did you mean join-worker or join-server?'],
  ['help unistall', {}, 'Did you mean uninstall?'],
  ['install', { PIPEOPS_TOKEN: '"hunter22' }, 'a quote at only one end'],
  ['install', { PIPEOPS_TOKEN: 'PIPEOPS_TOKEN=hunter22' }, "without a variable's name"],
  ['join-worker', { K3S_URL: 'https:/10.0.0.1' }, 'must be a URL'],
  ['join-worker', { K3S_URL: 'https//10.0.0.1' }, 'must be a URL'],
])('%j with %j is refused with its cause', async (line, env, cause) => {
  const error = await given(line, env).catch((thrown) => thrown);
  expect(error.exitCode).toBe(64);
  expect(`${error.message} ${error.fix}`).toContain(cause);
  expect(error.message).not.toContain('hunter22');
});

test('help reaches a subcommand, and gives defaults as part of a sentence', () => {
  expect(parseArguments(['help', 'app', 'install'])).toMatch(/^Usage: slipway app install/);
  const help = parseArguments(['status', '--help']).replace(/\s+/g, ' ');
  expect(help).toContain('(default: the current context)');
  expect(help).toContain('(default: KUBECONFIG, else ~/.kube/config)');
});

test('long help is grouped by topic, and no help lists a command that only Slipway runs', () => {
  expect(parseArguments(['install', '--help'])).toMatch(
    /^Agent:\n {2}--no-agent.*^Cluster:\n.*^Apps:\n.*^Options:\n/ms,
  );
  expect(parseArguments(['fleet', '--help'])).toMatch(/apply.*reset/s);
  expect(parseArguments(['fleet', '--help'])).not.toContain('inspect-host');
});
