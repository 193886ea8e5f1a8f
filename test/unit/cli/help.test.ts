import { expect, test } from 'vitest';
import { COMMANDS } from '../../../src/cli/commands.ts';
import { parseArguments } from '../../../src/cli/parse.ts';

const helpOf = (name = '') => parseArguments(['help', ...name.split(' ').filter(Boolean)]) as string;

test('the help of every command fits in 80 columns', () => {
  const lines = ['', ...COMMANDS.map(({ name }) => name)].flatMap((name) => helpOf(name).split('\n'));
  expect([...new Set(lines.filter((line) => line.length > 80))]).toEqual([]);
});

test('the top-level help has the four common tasks, and each of their commands parses', () => {
  const [, tasks] = helpOf().split('Common tasks:');
  expect(tasks).toMatch(/on a laptop.*in production.*from the PipeOps scripts.*a dead server/s);
  const commands = [...tasks.matchAll(/^ {4}slipway (.*)/gm)].map(([, line]) => parseArguments(line.split(' ')));
  expect(new Set(commands.map(({ command }) => command.name))).toEqual(
    new Set(['install', 'kubectl', 'uninstall', 'backup', 'status', 'backup list', 'restore']),
  );
});
