import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';

export const fixture = (name: string) => join(import.meta.dirname, '../../fixtures/apps', name);

/** The path of a file that lasts as long as the test. */
export function fileWith(text: string) {
  const folder = mkdtempSync(join(tmpdir(), 'slipway-test-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  writeFileSync(join(folder, 'file.yaml'), text);
  return join(folder, 'file.yaml');
}
