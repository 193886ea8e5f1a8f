// What only the compiled binary can show: Bun's own habits, and downloads on a real host.
import { afterEach, expect, test } from 'vitest';
import { pushAgentChart } from '../lab/agent/chart.ts';
import { versions } from '../lab/build/tools.ts';
import { type Host, useLab } from '../lab/index.ts';
import { slipwayJson } from './support/slipway.ts';

let host: Host;
const lab = useLab(async (lab) => {
  host = await lab.host('plain');
});

afterEach(async ({ task }) => {
  if (task.result?.state !== 'skip') await Promise.all([lab.mirror.clearFaults(), lab.mirror.clearRequests()]);
});

async function failedInstall(env = {}) {
  const { code, error, stderr } = await slipwayJson(host, ['install', '--cluster-type', 'k3s', '--yes'], { env });
  expect(code, stderr).toBe(1);
  expect(await host.exists('/usr/local/bin/k3s')).toBe(false);
  return error;
}

test('a .env and a bunfig.toml in the working directory are not read', async () => {
  await host.write('/srv/planted/.env', 'PIPEOPS_CLUSTER_NAME=planted\nK3S_URL=https://planted.lab.test:6443\n');
  await host.write('/srv/planted/bunfig.toml', 'preload = ["./preload.js"]\n');
  await host.write('/srv/planted/preload.js', 'require("node:fs").writeFileSync("/srv/planted/ran", "")');
  const { stdout } = await host.slipway(['render', '--json'], { cwd: '/srv/planted' });
  expect(JSON.parse(stdout).settings.clusterName).toBe('default-cluster');
  expect(await host.exists('/srv/planted/ran')).toBe(false);
});

test.each([
  [{ corrupt: true }, 'checksum-mismatch'],
  [{ html: true }, 'download-login-page'],
  [{ status: 404 }, 'download-not-found'],
])('a k3s download that is served with %j is never installed', async (fault, code) => {
  await lab.mirror.fault('/k3s', fault);
  expect(await failedInstall()).toMatchObject({ code });
  expect(await host.must('find /var/cache/slipway -name k3s -o -name k3s.part')).toBe('');
});

test('an unknown CA is named, even with NODE_TLS_REJECT_UNAUTHORIZED=0', async () => {
  const error = await failedInstall({ SLIPWAY_CA_FILE: undefined, NODE_TLS_REJECT_UNAUTHORIZED: '0' });
  expect(error).toMatchObject({ code: 'certificate-untrusted', evidence: expect.stringContaining('Slipway lab CA') });
});

test("a CA in the system's store is trusted, also beside a CA file, and through a proxy", async () => {
  await host.must(`cp /opt/lab/ca.crt /usr/local/share/ca-certificates/ && update-ca-certificates
    cp "$(ls /usr/share/ca-certificates/mozilla/* | head -n 1)" /opt/other.crt`);
  // Only a client that trusts the mirror gets as far as its 404.
  await lab.mirror.fault('/k3s', { status: 404 });
  for (const env of [
    { SLIPWAY_CA_FILE: undefined },
    { SLIPWAY_CA_FILE: '/opt/other.crt', https_proxy: lab.proxy.url },
  ]) {
    expect(await failedInstall(env)).toMatchObject({ code: 'download-not-found' });
  }
  expect(JSON.stringify(await lab.proxy.requests())).toContain('mirror.lab.test');
});

test.each([versions.helm, versions.helm3])(
  "Helm %s trusts a registry by the system's store beside a CA file, and by a CA file alone",
  async (helm) => {
    await pushAgentChart(host, '1.0.0');
    const chart = 'oci://ghcr.io/pipeopshq/pipeops-agent/pipeops-agent';
    await host.write('/srv/oci.yaml', `name: oci\nsteps: [{helm: {release: oci, namespace: oci, chart: '${chart}'}}]`);
    await host.must('cp "$(ls /usr/share/ca-certificates/mozilla/* | head -n 1)" /opt/other.crt');
    const render = (caFile: string) =>
      host.slipway(['app', 'render', '/srv/oci.yaml', '--ca-file', caFile], { env: { HELM_VERSION: helm } });
    const rendered = { code: 0, stdout: expect.stringContaining('kind: Deployment') };

    await host.must('rm -f /usr/local/share/ca-certificates/ca.crt; update-ca-certificates');
    expect(await render('/opt/lab/ca.crt')).toMatchObject(rendered);
    expect((await render('/opt/other.crt')).stderr).toContain('unknown authority');
    await host.must('cp /opt/lab/ca.crt /usr/local/share/ca-certificates/; update-ca-certificates');
    expect(await render('/opt/other.crt')).toMatchObject(rendered);
  },
);
