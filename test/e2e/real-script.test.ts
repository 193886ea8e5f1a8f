// scripts/test-real.sh is meant for real clusters. Here it meets the lab's, which keeps its commands in step with Slipway.
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { kubernetesDirectory } from '../lab/build/tools.ts';
import { fullRun, useLab } from '../lab/index.ts';
import { repoRoot } from '../lab/paths.ts';

describe.runIf(fullRun)('scripts/test-real.sh', () => {
  const lab = useLab();

  test('passes on the k3s stand-in', async () => {
    const host = await lab.host('disposable', { mounts: { '/opt/scripts': join(repoRoot, 'scripts') } });
    await host.must(['ln', '-s', `${kubernetesDirectory()}/kubectl`, '/usr/bin/kubectl']);
    const env = { ...lab.settings, INSTALL_MONITORING: undefined, SLIPWAY_TEST_BINARY: host.slipwayPath };
    const { stdout, stderr } = await host.run('/opt/scripts/test-real.sh --disposable k3s', { user: 'dev', env });
    expect(stdout, stderr).toContain('PASSED: k3s (--agent, monitoring true)');
  }, 1_200_000);
});
