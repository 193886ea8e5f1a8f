// The PipeOps one-liners, with only the address changed, against a directory made by scripts/release.
import { mkdtempSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { afterAll, expect } from 'vitest';
import { sha256File } from '../lab/build/cache.ts';
import { type Host, useLab, waitFor } from '../lab/index.ts';
import { slipwayBinary } from '../lab/paths.ts';
import { must } from '../lab/process.ts';
import { useSteps } from './support/steps.ts';

const SITE = 'http://releases.lab.test/site';
const scratch = mkdtempSync(join(tmpdir(), 'slipway-release-'));
const given = process.env.SLIPWAY_TEST_RELEASE;
const directory = given ? resolve(given) : scratch;
afterAll(() => rmSync(scratch, { recursive: true }));

let server: Host;
const lab = useLab(async (lab) => {
  if (!given) await must(['sh', 'scripts/release', '--only', 'linux-x64', '--url', SITE, '--out', directory]);
  const files = readdirSync(directory).map((name) => [`site/${name}`, { file: join(directory, name) }]);
  await lab.releases.publish(Object.fromEntries(files));
  server = await lab.host('server');
});

// A directory that was stamped for its public address has to be told the lab's.
const environment = () => ({ ...lab.settings, SLIPWAY_RELEASE_URL: given ? SITE : undefined });
const curl = (name) => `curl -fsSL ${SITE}/${name}`;
const asDev = (host, line, options = {}) => host.run(line, { user: 'dev', env: environment(), ...options });
const agents = () => server.kubectl(['get', 'deployments', '-A', '--field-selector=metadata.name=pipeops-agent']);
const registered = async () => (await lab.pipeops.connected()).map(({ name }) => name);

async function succeeds(running) {
  const { code, stdout, stderr } = await running;
  expect(code, stdout + stderr).toBe(0);
}

/** sudo clears the environment, so the lab's addresses, though not the token, are set in sudo's own configuration. */
async function configureForSudo(host) {
  const { PIPEOPS_TOKEN: _, ...rest } = environment();
  const lines = Object.entries(rest).flatMap(([name, value]) => (value ? `${name}=${value}\n` : []));
  await host.write('/etc/sudo-environment', lines.join(''));
  await host.write('/etc/sudoers.d/lab', 'Defaults env_file=/etc/sudo-environment\n', { mode: 0o440 });
}

const test = useSteps();

test('the directory contains the binary under test, in under 50 MB, and its checksums match', async () => {
  await must(['sh', '-c', 'cd "$0" && sha256sum --check --strict checksums.txt', directory]);
  expect(statSync(join(directory, 'slipway-linux-x64.gz')).size).toBeLessThan(50e6);
  expect(readFileSync(join(directory, 'install.sh'), 'utf8')).toContain(
    `${await sha256File(slipwayBinary)}  slipway-linux-x64`,
  );
});

test.step('curl k8-install.sh | bash, as an ordinary user', async () => {
  await succeeds(asDev(server, `export CLUSTER_NAME=first; ${curl('k8-install.sh')} | bash`));
  expect(await registered()).toEqual(['first']);
  const fetched = (await lab.releases.requests()).map(({ path }) => path);
  expect(fetched).not.toContain('site/checksums.txt');
});

test('curl k8-join-worker.sh | bash, with K3S_URL and K3S_TOKEN', async () => {
  const token = (await server.read('/var/lib/rancher/k3s/server/node-token')).trim();
  const env = { ...environment(), K3S_URL: `https://${server.address}:6443`, K3S_TOKEN: token };
  const worker = await lab.host('worker');
  await succeeds(asDev(worker, `${curl('k8-join-worker.sh')} | bash`, { env }));
  expect(await server.kubectl(['get', 'node', 'worker'])).toMatch(/ Ready /);
  await worker.stop();
  await server.kubectl(['delete', 'node', 'worker']);
});

test('FORCE=true curl k8-uninstall.sh | bash is refused, with the form that works', async () => {
  const { code, stderr } = await asDev(server, `FORCE=true ${curl('k8-uninstall.sh')} | bash`);
  expect(stderr).toContain('bash -s -- --force');
  expect(code).toBe(1);
  expect(await agents()).toContain('pipeops-agent');
});

test.step('curl k8-uninstall.sh | bash -s -- --force --keep-data', async () => {
  await succeeds(asDev(server, `${curl('k8-uninstall.sh')} | bash -s -- --force --keep-data`));
  expect(await agents()).toBe('');
});

test("k8-agent.yaml, edited with the vendor's sed, registers", async () => {
  const manifest = await server.must(`${curl('k8-agent.yaml')} |
    sed 's/PIPEOPS_TOKEN: "your-token-here"/PIPEOPS_TOKEN: "${lab.settings.PIPEOPS_TOKEN}"/' |
    sed 's/cluster_name: "default-cluster"/cluster_name: "by-hand"/' |
    sed 's|https://api.pipeops.io|http://api.lab.test|'`);
  await server.kubectl(['apply', '-f', '-'], { input: manifest });
  await waitFor(async () => (await registered()).includes('by-hand'));
});

test('curl k8-install.sh | bash -s -- uninstall also removes the cluster', async () => {
  await succeeds(asDev(server, `${curl('k8-install.sh')} | bash -s -- uninstall --force`));
  expect(await server.exists('/usr/local/bin/k3s')).toBe(false);
});

test('curl k8-install.sh | sudo bash names sudo as the cause with no terminal, and asks on one', async () => {
  await server.stop();
  const host = await lab.host('other');
  await configureForSudo(host);
  const line = `${curl('k8-install.sh')} | sudo bash`;
  const refused = await asDev(host, line);
  expect(refused.stderr).toMatch(/sudo does not pass on/);
  expect(refused.code).not.toBe(0);

  const running = host.spawn(line, { user: 'dev', env: environment(), tty: true });
  await running.waitForText(/PipeOps token/);
  running.type(`${lab.settings.PIPEOPS_TOKEN}\r`);
  await running.waitForText(/cluster's name/);
  running.type('\r');
  await running.waitForText(/Yes/);
  running.type('y');
  await succeeds(running.done);
  expect(running.text).not.toContain(lab.settings.PIPEOPS_TOKEN);
  expect(await registered()).toContain('default-cluster');
});
