import { expect, test } from 'vitest';
import { markValues, withoutLastMessages } from '../../../src/diagnostics/cluster.ts';
import { redact } from '../../../src/engine/redact.ts';
import { encodeSecret } from '../../../src/kube/objects.ts';

test("each of an app's secret inputs is redacted on its own, and ordinary values are not", () => {
  const inputs = {
    pass: 'first-input',
    keys: ['second-input'],
    file: { adminPassword: 'nested-one', mode: 'ordinary' },
  };
  markValues({
    metadata: { name: 'slipway-app-acme' },
    data: encodeSecret({ 'app.json': JSON.stringify({ format: 1, inputs, marks: {} }) }),
  });
  expect(redact('first-input second-input nested-one ordinary')).toBe('[redacted] [redacted] [redacted] ordinary');
});

test("a container's last message is dropped, and its termination reason is kept", () => {
  const podWith = (terminated) => ({
    status: {
      initContainerStatuses: [{ state: { terminated } }],
      containerStatuses: [{ state: { waiting: { message: 'back-off' } }, lastState: { terminated } }],
    },
  });
  expect(withoutLastMessages(podWith({ exitCode: 1, message: 'a line of its log' }))).toEqual(podWith({ exitCode: 1 }));
});
