import { CHANGING, INSTALLATION } from '../../settings/table.ts';
import type { Command } from '../command.ts';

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
    load: async () => (await import('../../actions/bundle-create.ts')).run,
  },
  {
    name: 'bundle inspect',
    summary: 'Verify a bundle, and list what it holds',
    operands: '<file>',
    settings: [],
    load: async () => (await import('../../actions/bundle-inspect.ts')).run,
  },
  {
    name: 'bundle filter',
    summary: 'Have the manifests on standard input use the images that nodes hold',
    settings: [],
    load: async () => (await import('../../actions/bundle-filter.ts')).run,
  },
];
