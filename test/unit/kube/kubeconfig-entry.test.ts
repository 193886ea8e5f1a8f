import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { draftOf } from '../../../src/host/files.ts';
import { KubeconfigFile } from '../../../src/kube/kubeconfig-entry.ts';

test("a killed run's temporary file beside a kubeconfig is deleted, and the user's numbered copy is kept", async () => {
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

test("an empty item in a list does not cause the user's entry to be deleted instead of Slipway's", async () => {
  const home = mkdtempSync(join(tmpdir(), 'slipway-test-'));
  onTestFinished(() => rmSync(home, { recursive: true }));
  const path = join(home, 'config');
  writeFileSync(path, 'users:\n- null\n- name: prod\n- name: slipway-k3s\n');
  const file = await KubeconfigFile.open(path);
  file.drop('slipway-k3s');
  await file.save({ backUp: false });
  expect(readFileSync(path, 'utf8')).toBe('users:\n- null\n- name: prod\n');
});
