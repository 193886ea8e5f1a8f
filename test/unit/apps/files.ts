import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';

export const fixture = (name: string) => join(import.meta.dirname, '../../fixtures/apps', name);

/** The path of a file that lasts as long as the test. */
export function fileWith(text: string) {
  const directory = mkdtempSync(join(tmpdir(), 'slipway-test-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  writeFileSync(join(directory, 'file.yaml'), text);
  return join(directory, 'file.yaml');
}
