import { basename } from 'node:path';
import type { AppRequest } from '../apps/framework/values.ts';
import { readRequests } from '../apps/list.ts';
import { contentsFor, requireK3s } from '../bundle/contents.ts';
import { BundleMaker } from '../bundle/create.ts';
import { describeBundle } from '../bundle/open.ts';
import type { Caller } from '../engine/caller.ts';
import { outputFile } from '../host/archive.ts';
import { commandLine } from '../host/exec.ts';
import { thisArch } from '../host/platform.ts';
import type { Action, Report } from './action.ts';
import { beforeDownloading } from './recipe-consent.ts';

export async function run(caller: Caller): Promise<Action | Report> {
  requireK3s(caller.settings);
  const requests = await readRequests(caller.settings.app, caller.settings);
  return beforeDownloading(requests, () => createBundle(caller, requests));
}

async function createBundle(caller: Caller, requests: AppRequest[]): Promise<Action> {
  const { settings } = caller;
  const output = await outputFile(settings, 'bundle');
  const apps = requests.map(({ app }) => app.name);
  const maker = new BundleMaker(settings.arch ?? thisArch(), settings, await contentsFor(settings, requests), apps);
  await caller.lock('bundle');
  const name = basename(output.path);
  return {
    target: `the bundle ${output.path}`,
    plan: maker.plan(output),
    isAllNeeded: true,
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
    // A dry run does not hold the lock, so the temporary file may belong to another run.
    cleanUp: settings.dryRun ? undefined : () => maker.cleanUp(),
  };
}
