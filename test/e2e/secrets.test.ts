// Known secrets are planted, every day-one and day-two command is run, and all that they leave is searched.
import { expect, test } from 'vitest';
import { type Host, useLab } from '../lab/index.ts';

const PLANTED = {
  token: 'planted-pipeops-token',
  refused: 'planted-refused-token',
  proxy: 'planted-proxy-password',
  value: 'planted-helm-value',
};

let server: Host;
let worker: Host;
const lab = useLab(async (lab) => {
  [server, worker] = await Promise.all([lab.host('server'), lab.host('worker')]);
  await lab.pipeops.setTokens([PLANTED.token]);
  // Slipway starts every program through /bin/sh, so this sees each command line, however briefly it runs.
  const recorder = '#!/bin/dash\nprintf "%s\\n" "$*" >>/run/arguments\nexec /bin/dash "$@"\n';
  for (const host of [server, worker]) {
    await host.write('/usr/bin/sh.new', recorder, { mode: 0o755 });
    await host.must('install -m 666 /dev/null /run/arguments && mv /usr/bin/sh.new /usr/bin/sh');
  }
});

test('no secret reaches an output, log, receipt, ConfigMap, diagnostics archive or command line', async () => {
  const said: string[] = [];
  const proxy = lab.proxy.url.replace('//', `//someone:${PLANTED.proxy}@`);
  const slipway = async (host: Host, args: string[], env = {}, code = 0) => {
    const result = await host.slipway([...args, '--verbose'], {
      env: { PIPEOPS_TOKEN: PLANTED.token, HTTPS_PROXY: proxy, ...env },
    });
    expect(result.code, result.stderr).toBe(code);
    said.push(result.stdout, result.stderr);
    return result.stdout;
  };
  await server.write('/run/values.yaml', `grafana:\n  env:\n    SMTP_PASSWORD: ${PLANTED.value}\n`);
  const monitoring = ['--monitoring', '--component-values', 'kube-prometheus-stack=/run/values.yaml'];
  await slipway(server, ['install', '--dry-run', '--json', ...monitoring]);
  await slipway(server, ['install', '--json', ...monitoring]);
  await slipway(server, ['install', '--monitoring'], { PIPEOPS_TOKEN: PLANTED.refused }, 1);
  await slipway(server, ['status', '--json'], { INSTALL_MONITORING: undefined });
  const { join } = JSON.parse((await server.slipway(['cluster-info', '--json'])).stdout);
  await slipway(worker, ['join-worker', '--json'], { K3S_URL: join.server, K3S_TOKEN: join.token });
  await slipway(server, ['backup', '--output', '/run/backup']);
  for (const host of [server, worker])
    await slipway(host, ['diagnostics', '--output', '/run/diagnostics.tar.gz'], { PIPEOPS_TOKEN: undefined });

  const grafana = await server.kubectl([
    '-n',
    'pipeops-monitoring',
    'get',
    'secret/grafana-admin',
    '-o',
    'jsonpath={.data.admin-password}',
  ]);
  const serverToken = (await server.read('/var/lib/rancher/k3s/server/token')).trim().split(':').at(-1);
  const secrets = { ...PLANTED, grafana: atob(grafana), serverToken, joinToken: join.token.split('.').at(-1) };
  const leftOn = (host: Host) =>
    host.must(
      'cat /run/arguments /var/lib/slipway/logs/* /var/lib/slipway/receipts/*; tar -xzOf /run/diagnostics.tar.gz; ps -ewwo args',
    );
  const found = [
    await leftOn(server),
    await leftOn(worker),
    await server.kubectl(['get', 'configmaps,leases', '-A', '-o', 'yaml']),
  ];
  await slipway(server, ['uninstall', '--force', '--keep-data', '--uninstall-k3s', '--json']);
  found.push(await server.must('cat /run/arguments /var/lib/slipway/logs/*'), ...said);

  const everything = found.join('\n');
  expect(found[0]).toMatch(/^-c exec .*helm.* upgrade /m);
  expect(everything).toContain('Cluster registered successfully');
  for (const [name, secret] of Object.entries(secrets)) {
    expect(secret.length, name).toBeGreaterThan(10);
    expect(
      everything.split('\n').filter((line) => line.includes(secret) || line.includes(btoa(secret))),
      name,
    ).toEqual([]);
  }
  expect(await server.read('/var/lib/slipway/kept/k3s.json')).not.toMatch(
    new RegExp(`${PLANTED.token}|${btoa(PLANTED.token)}`),
  );
});
