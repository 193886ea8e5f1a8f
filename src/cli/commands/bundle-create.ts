import { contentsFor } from '../../bundle/contents.ts';
import { BundleMaker } from '../../bundle/create.ts';
import { requireK3s } from '../../bundle/fit.ts';
import { commandLine } from '../../host/exec.ts';
import { outputFile } from '../../host/output-file.ts';
import { thisArch } from '../../host/platform.ts';
import { readRequests } from '../apps/install.ts';
import { describeBundle } from '../bundle/describe.ts';
import { DRY_RUN_OVER } from '../legacy.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const { settings } = session;
  requireK3s(settings);
  const output = await outputFile(settings, 'bundle');
  const requests = await readRequests(session, settings.app);
  const apps = requests.map(({ app }) => app.name);
  const maker = new BundleMaker(settings.arch ?? thisArch(), settings, await contentsFor(settings, requests), apps);
  await session.lock('bundle');
  try {
    await session.run(maker.steps(output));
  } finally {
    if (!settings.dryRun) await maker.cleanUp();
  }
  if (!maker.made) return session.say(`\n${DRY_RUN_OVER}`);

  Object.assign(session.result, { file: output.path, bundle: maker.made });
  const name = output.path.split('/').at(-1) ?? '';
  session.say(`\nWrote ${output.path}\n${describeBundle(maker.made)}\n\nCopy it to each host, and run there:`);
  session.say(`  ${commandLine(['tar', '-xzOf', name, 'slipway.gz'])} | gunzip >slipway && chmod +x slipway`);
  session.say(`  ${commandLine(['./slipway', 'install', '--bundle', name])}`);
}
