import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect } from 'vitest';
import { scriptLayer } from '../lab/build/cache.ts';
import { fullRun, type Host, useLab } from '../lab/index.ts';
import { must } from '../lab/process.ts';
import { useSteps } from './support/steps.ts';

describe.runIf(fullRun)('under qemu-user', () => {
  let release: string | undefined;
  let host: Host;
  afterAll(() => release && rmSync(release, { recursive: true }));

  const lab = useLab(async (lab) => {
    release = mkdtempSync(join(tmpdir(), 'slipway-arm64-'));
    await must(['sh', 'scripts/release', '--only', 'linux-arm64', '--out', release]);
    const emulators = await scriptLayer('emulators', 'build/emulators.sh');
    const mounts = {
      '/opt/qemu': join(emulators, 'usr/bin'),
      '/opt/arm64': join(emulators, 'usr/aarch64-linux-gnu'),
      '/opt/release': release,
    };
    host = await lab.host('emulated', { mounts });
    await host.must('gzip -dc /opt/release/slipway-linux-arm64.gz | install /dev/stdin /root/slipway-arm64');
  });

  async function expectRegistered(name, command) {
    const { code, stderr } = await host.run(`${command} --cluster-name ${name} --yes`, { env: lab.settings });
    expect(code, stderr).toBe(0);
    expect(await lab.pipeops.connected()).toContainEqual(expect.objectContaining({ name }));
  }

  const test = useSteps();

  test.step('a CPU with SSE4.2 and no AVX installs k3s and the agent', () =>
    expectRegistered('old-cpu', `/opt/qemu/qemu-x86_64-static -cpu Nehalem ${host.slipwayPath} --cluster-type k3s`));

  test('the arm64 build deploys the agent to that cluster', () =>
    expectRegistered(
      'arm64',
      `/opt/qemu/qemu-aarch64-static -L /opt/arm64 /root/slipway-arm64 \
        --cluster-type existing --kubeconfig /etc/rancher/k3s/k3s.yaml`,
    ));
});
