import { mkdirSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { draftOf } from '../../../src/host/files.ts';
import { KubeconfigFile } from '../../../src/kube/kubeconfig-entry.ts';

test("the draft that a killed run left beside a kubeconfig goes, and the user's numbered copy stays", async () => {
  const home = mkdtempSync(join(tmpdir(), 'slipway-test-'));
  onTestFinished(() => rmSync(home, { recursive: true }));
  const path = join(home, '.kube/config');
  mkdirSync(join(home, '.kube'));
  writeFileSync(`${path}.20260101`, 'mine');

  writeFileSync(draftOf(path), 'half');
  await (await KubeconfigFile.open(path)).save({ backUp: false });
  expect(readdirSync(join(home, '.kube')).sort()).toEqual(['config', 'config.20260101']);

  writeFileSync(draftOf(path), 'half');
  await (await KubeconfigFile.open(path)).remove();
  expect(readdirSync(join(home, '.kube'))).toEqual(['config.20260101']);
});
