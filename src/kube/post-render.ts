import { join } from 'node:path';
import { writeAtomically } from '../host/files.ts';
import { cacheFolder } from '../host/paths.ts';

const FILTER = ['bundle', 'filter'];
const PLUGIN = {
  apiVersion: 'v1',
  name: 'slipway',
  version: '1.0.0',
  type: 'postrenderer/v1',
  runtime: 'subprocess',
  // Helm splits the command at spaces before it expands it, so a variable carries any path whole.
  runtimeConfig: { platformCommand: [{ command: '$SLIPWAY_PROGRAM', args: FILTER }] },
};

export interface PostRenderer {
  argv: string[];
  env: Record<string, string | undefined>;
}

/** Has Helm pass what it renders through `slipway bundle filter`, since no value reaches every chart's pull policy. */
export async function pullFilter(helmMajor: number): Promise<PostRenderer> {
  const env = { SLIPWAY_CONFIG: undefined, SLIPWAY_PROGRAM: process.execPath };
  if (helmMajor < 4) {
    return {
      argv: [`--post-renderer=${process.execPath}`, ...FILTER.map((word) => `--post-renderer-args=${word}`)],
      env,
    };
  }
  const plugins = join(cacheFolder(), 'helm-plugins');
  await writeAtomically(join(plugins, PLUGIN.name, 'plugin.yaml'), JSON.stringify(PLUGIN));
  return { argv: [`--post-renderer=${PLUGIN.name}`], env: { ...env, HELM_PLUGINS: plugins } };
}
