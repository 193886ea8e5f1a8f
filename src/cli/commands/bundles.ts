import { CHANGING, INSTALLATION } from '../../settings/table.ts';
import type { Command } from '../command.ts';

export const BUNDLE_COMMANDS: Command[] = [
  {
    name: 'bundle create',
    summary: 'Save every download of an install in one file, for hosts with no internet access',
    // It accepts all the settings of `install`, so that one command line or config file serves both.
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
    summary: 'Verify a bundle, and list its contents',
    operands: '<file>',
    settings: [],
    load: async () => (await import('../../actions/bundle-inspect.ts')).run,
  },
  {
    name: 'bundle filter',
    summary: 'Rewrite the manifests on standard input to use the images that are already on the nodes',
    settings: [],
    load: async () => (await import('../../actions/bundle-filter.ts')).run,
  },
];
