import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { reuseUnitPropertiesUntil, unitProperties } from '../../../src/host/systemd.ts';

test("systemd's answers are reused for the same unit, and only until the first change", async () => {
  const directory = mkdtempSync(join(tmpdir(), 'slipway-systemd-'));
  writeFileSync(join(directory, 'systemctl'), '#!/bin/sh\necho "Asker=$$"\n', { mode: 0o755 });
  vi.stubEnv('PATH', directory);
  onTestFinished(() => {
    vi.unstubAllEnvs();
    rmSync(directory, { recursive: true });
  });
  const ask = async (unit = 'k3s') => (await unitProperties(unit, ['Asker'], new AbortController().signal)).Asker;
  const changing = new AbortController();
  reuseUnitPropertiesUntil(changing.signal);
  const [first, second] = await Promise.all([ask(), ask()]);
  expect(second).toBe(first);
  expect(await ask('other')).not.toBe(first);
  changing.abort();
  expect(new Set([first, await ask(), await ask()]).size).toBe(3);
});
