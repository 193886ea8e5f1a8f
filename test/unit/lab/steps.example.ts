// The input of steps.test.ts. The variables SOFT and THROW name the tests that fail.
import { appendFileSync } from 'node:fs';
import { beforeEach, describe, expect, test } from 'vitest';
import { useSteps } from '../../e2e/support/steps.ts';

const named = (name: string) =>
  [
    name,
    async () => {
      appendFileSync(process.env.LOG, `${name}\n`);
      expect.soft(name).not.toBe(process.env.SOFT);
      if (process.env.THROW?.split(',').includes(name)) throw new Error(`${name} broke`);
    },
  ] as const;

// `useLab` has such a hook.
beforeEach((context) => context.skip(false));

describe('another host', () => {
  const test = useSteps(named('prepare')[1]);
  test.step(...named('boot'));
  test(...named('reboot'));
});

describe('a server', () => {
  const test = useSteps();
  test.step(...named('install'));
  test(...named('status'));
  test.for(['backup'])('%s', (name) => named(name)[1]());
  test.stepIf(false)(...named('disabled step'));
  describe.runIf(false)('a disabled group', () => test.step(...named('step in a disabled group')));
  describe('a group', () => test.stepIf(true)(...named('join')));
  test(...named('uninstall'));
  test.step(...named('purge'));
});

test(...named('unrelated'));
