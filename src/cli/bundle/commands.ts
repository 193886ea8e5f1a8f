import type { Command } from '../command.ts';
import { CHANGING, INSTALLATION } from '../setting-groups.ts';

export const BUNDLE_COMMANDS: Command[] = [
  {
    name: 'bundle create',
    summary: 'Put all that an install downloads into one file, for hosts with no internet',
    // All of the install's settings, so that one command line or config file serves both.
    settings: [
      'arch',
      'output',
      'force',
      'extraImage',
      'app',
      'set',
      'values',
      'withPrerequisites',
      ...INSTALLATION.filter((key) => key !== 'bundle'),
      ...CHANGING,
    ],
    legacy: true,
    load: async () => (await import('../commands/bundle-create.ts')).run,
  },
  {
    name: 'bundle inspect',
    summary: 'Verify a bundle, and list what it holds',
    operands: '<file>',
    settings: [],
    legacy: true,
    load: async () => (await import('../commands/bundle-inspect.ts')).run,
  },
  {
    name: 'bundle filter',
    summary: 'Have the manifests on standard input use the images that nodes hold',
    settings: [],
    legacy: true,
    load: async () => (await import('../commands/bundle-filter.ts')).run,
  },
];
