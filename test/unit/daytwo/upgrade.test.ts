import { expect, test } from 'vitest';
import {
  requireNextVersion,
  requireNoneLeftBehind,
  requireServerFirst,
} from '../../../src/distros/k3s/version-skew.ts';
import { withTag } from '../../../src/host/image-name.ts';

function verdict(check: () => void) {
  try {
    return check() ?? 'allowed';
  } catch (error) {
    return error.code;
  }
}

test.each([
  ['v1.33.4+k3s1', 'v1.33.4+k3s1', 'allowed'],
  ['v1.33.9+k3s1', 'v1.33.10+k3s1', 'allowed'],
  ['v1.33.4+k3s1', 'v1.34.0-rc1+k3s1', 'allowed'],
  ['v1.33.4+k3s2', 'v1.33.4+k3s1', 'upgrade-downgrade'],
  ['v1.33.10+k3s1', 'v1.33.9+k3s1', 'upgrade-downgrade'],
  ['v1.34.0+k3s1', 'v1.34.0-rc1+k3s1', 'upgrade-downgrade'],
  ['v1.33.4+k3s1', 'v1.35.0+k3s1', 'upgrade-skips-minor'],
])('from %s to %s: %s', (from, to, expected) => {
  expect(verdict(() => requireNextVersion(from, to))).toBe(expected);
});

test('nodes stay within the skew that Kubernetes supports', () => {
  const node = (kubeletVersion: string, labels = {}) => ({
    metadata: { name: 'n', labels },
    status: { nodeInfo: { kubeletVersion } },
  });
  const server = { 'node-role.kubernetes.io/control-plane': 'true' };
  const to135 = (...nodes) => verdict(() => requireNoneLeftBehind(nodes, 'v1.35.0+k3s1'));
  expect(to135(node('v1.32.1+k3s1'), node('v1.34.1+k3s1', server))).toBe('allowed');
  expect(to135(node('v1.31.1+k3s1'))).toBe('upgrade-out-of-order');
  expect(to135(node('v1.33.1+k3s1', server))).toBe('upgrade-out-of-order');
  expect(verdict(() => requireServerFirst('v1.34.1+k3s1', 'v1.34.3+k3s1'))).toBe('allowed');
  expect(verdict(() => requireServerFirst('v1.33.4+k3s1', 'v1.34.3+k3s1'))).toBe('upgrade-out-of-order');
});

test.each(['host:5000/agent', 'host:5000/agent:old', `host:5000/agent:old@sha256:${'0'.repeat(64)}`])(
  '%s takes a new tag',
  (image) => {
    expect(withTag(image, 'new')).toBe('host:5000/agent:new');
  },
);
