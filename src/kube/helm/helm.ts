import { join } from 'node:path';
import { coerce, lt } from 'semver';
import { ensureTool } from '../../download/tools.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { mergeValues } from '../../engine/values.ts';
import { commandFailed, type ExecOptions, exec, lastLines, run } from '../../host/exec.ts';
import { cacheFolder } from '../../host/paths.ts';
import type { Settings } from '../../settings/table.ts';
import { type ClusterAccess, withKubeconfig } from '../kubeconfig.ts';

/** The first with release labels. */
const OLDEST_HELM = '3.13.0';

export interface Helm {
  major: number;
  /** Returns standard output. `values` go to standard input, for `--values=-`. */
  run(argv: string[], options?: { values?: object[]; signal?: AbortSignal; env?: ExecOptions['env'] }): Promise<string>;
}

/** The host's Helm, or a downloaded one. Without `access` it is given no cluster. */
export async function openHelm(settings: Settings, activity: Activity, access?: ClusterAccess): Promise<Helm> {
  const program = await ensureTool('helm', settings, activity);
  const env = {
    // These could point Helm at another cluster or store than the one that Slipway reads.
    ...Object.fromEntries(
      Object.keys(process.env).flatMap((name) => (/^HELM_(KUBE|DRIVER|DEBUG)/.test(name) ? [[name, undefined]] : [])),
    ),
    KUBECONFIG: '/dev/null',
    HELM_KUBECONTEXT: access?.context,
    HELM_NO_PLUGINS: '1',
    HELM_CACHE_HOME: join(cacheFolder(), 'helm'),
  };
  const version = coerce(await run([program, 'version', '--short'], { env, signal: activity.signal }));
  if (!version || lt(version, OLDEST_HELM)) {
    throw new SlipwayError('helm-too-old', `${program} is Helm ${version ?? 'of an unknown version'}.`, {
      fix: `Upgrade it to ${OLDEST_HELM} or later, or take it off PATH so that Slipway downloads its own.`,
    });
  }
  return {
    major: version.major,
    async run(argv, { values, signal = activity.signal, env: more } = {}) {
      const input = values && JSON.stringify(mergeValues(values));
      const result = await withKubeconfig(access ?? { files: [env.KUBECONFIG] }, (KUBECONFIG) =>
        exec([program, ...argv], { env: { ...env, KUBECONFIG, ...more }, signal, input }),
      );
      if (result.code === 0) return result.stdout;
      const failure = commandFailed(['helm', ...argv.slice(0, 2)], result);
      if (failure.code === 'disk-full') throw failure;
      throw new SlipwayError('helm-failed', failure.message, {
        evidence: lastLines(result.stderr),
        fix: 'Mend what Helm reports, in your own values if you gave any, then run the same command.',
      });
    },
  };
}
