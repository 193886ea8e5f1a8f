// What a k3s host is left with by `stop` and by the renewal timer. The host itself is replaced here.

import { beforeEach, expect, test, vi } from 'vitest';
import { k3sHostFindings } from '../../../src/diagnostics/k3s-host.ts';
import { RENEWAL_TIMER, renewalTimerStep } from '../../../src/distros/k3s/certificates/upkeep.ts';
import { stopK3sStep } from '../../../src/distros/k3s/stop-start.ts';
import { Receipt } from '../../../src/engine/receipt.ts';
import { wouldChange } from '../../../src/engine/runner.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const host = vi.hoisted(() => ({ hasOtherKubelet: false, startsAtBoot: false, isTimerOn: false, unmounted: false }));

vi.mock('../../../src/host/exec.ts', async (original) => ({
  ...(await original()),
  exec: async () => ({ code: 0, stdout: '', stderr: '' }),
}));
vi.mock('../../../src/host/delete.ts', async (original) => ({
  ...(await original()),
  requireUnmounted: async () => void Object.assign(host, { unmounted: true }),
}));
vi.mock('../../../src/host/timer.ts', async (original) => ({
  ...(await original()),
  isTimerOn: async () => host.isTimerOn,
  timerStep: () => ({ id: 'timer', title: 'timer', inspect: async () => 'needed' }),
}));
vi.mock('../../../src/distros/k3s/service.ts', async (original) => ({
  ...(await original()),
  async holdAtBoot() {},
  async stopService() {},
  startsAtBoot: async () => host.startsAtBoot,
}));
vi.mock('../../../src/distros/k3s/stop.ts', () => ({
  async killShims() {},
  podProcesses: async () => [],
  hasOtherKubelet: async () => host.hasOtherKubelet,
}));
vi.mock('../../../src/distros/k3s/option-checks.ts', () => ({ configStatus: async () => [] }));
vi.mock('../../../src/distros/k3s/certificates/findings.ts', () => ({ certificateFindings: async () => [] }));
vi.mock('../../../src/backup/schedule/outcome.ts', () => ({ backupFindings: async () => [] }));

const { signal } = new AbortController();
const newSite = () => ({ receipt: Receipt.unsaved(), settings: resolveSettings() });

beforeEach(() => void Object.assign(host, { unmounted: false }));

test.for([true, false])("stop unmounts the kubelet's volumes unless another kubelet has them: %s", async (has) => {
  host.hasOtherKubelet = has;
  await stopK3sStep(newSite()).apply({ signal, progress() {}, warn() {} });
  expect(host.unmounted).toBe(!has);
});

test.for([true, false])(
  'status warns of a k3s that was started by hand after a stop, unless enabled: %s',
  async (is) => {
    host.startsAtBoot = is;
    const site = newSite();
    await site.receipt.record({ kind: 'held-at-boot', id: 'k3s', scope: 'cluster' });
    const idsWhen = async (state: string) =>
      (await k3sHostFindings({ cluster: { type: 'k3s' }, local: { site, state } }, signal)).map(({ id }) => id);
    expect([await idsWhen('running'), await idsWhen('stopped')]).toEqual([is ? [] : ['k3s.boot'], []]);
  },
);

test.for([true, false])('updating the renewal timer is a change unless it is on: %s', async (isOn) => {
  host.isTimerOn = isOn;
  const site = newSite();
  await site.receipt.record({ kind: 'timer', id: RENEWAL_TIMER, scope: 'cluster' });
  expect(await wouldChange(renewalTimerStep(site, 'server', true), site.receipt, signal)).toBe(!isOn);
});
