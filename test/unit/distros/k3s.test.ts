import { expect, test } from 'vitest';
import { parse } from 'yaml';
import { configFiles } from '../../../src/distros/k3s/config.ts';
import { DROP_IN } from '../../../src/distros/k3s/layout.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

test.each([
  [{}, undefined],
  [{ autoInstall: true }, ['traefik']],
  [{ autoInstall: true, agent: false }, undefined],
])('with %o, a new server disables %o', (given, disabled) => {
  const files = configFiles({ settings: resolveSettings(given), key: 'k3s', facts: {} }, { role: 'server' });
  expect(parse(files[DROP_IN])['disable+']).toEqual(disabled);
});
