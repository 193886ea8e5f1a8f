import { basename } from 'node:path';
import { contentsFor } from '../bundle/contents.ts';
import { BundleMaker } from '../bundle/create.ts';
import { requireK3s } from '../bundle/fit.ts';
import { describeBundle } from '../bundle/open.ts';
import { readRequests } from '../cli/apps/install.ts';
import type { Caller } from '../engine/caller.ts';
import { commandLine } from '../host/exec.ts';
import { outputFile } from '../host/output-file.ts';
import { thisArch } from '../host/platform.ts';
import type { Action } from './action.ts';

export async function run(caller: Caller): Promise<Action> {
  const { settings } = caller;
  requireK3s(settings);
  const output = await outputFile(settings, 'bundle');
  const requests = await readRequests({ settings } as never, settings.app);
  const apps = requests.map(({ app }) => app.name);
  const maker = new BundleMaker(settings.arch ?? thisArch(), settings, await contentsFor(settings, requests), apps);
  await caller.lock('bundle');
  const name = basename(output.path);
  return {
    target: `the bundle ${output.path}`,
    plan: maker.plan(output),
    report: async () => ({
      json: { file: output.path, bundle: maker.made },
      text: [
        `\nWrote ${output.path}`,
        maker.made && { table: describeBundle(maker.made) },
        '\nCopy it to each host, and run there:',
        `  ${commandLine(['tar', '-xzOf', name, 'slipway.gz'])} | gunzip >slipway && chmod +x slipway`,
        `  ${commandLine(['./slipway', 'install', '--bundle', name])}`,
      ],
    }),
    // A dry run has no lock, so the draft may be another run's.
    cleanUp: settings.dryRun ? undefined : () => maker.cleanUp(),
  };
}
