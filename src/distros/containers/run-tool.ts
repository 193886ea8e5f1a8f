import { stripVTControlCharacters } from 'node:util';
import { ensureTool } from '../../download/tools.ts';
import type { Activity } from '../../engine/step.ts';
import { type ExecOptions, exec } from '../../host/exec.ts';
import type { Site } from '../distro.ts';
import { toolFailed } from './failures.ts';
import { kubeconfigPath, type ToolType } from './tool.ts';

/** The tools' closing advice is about their private kubeconfig, and would mislead. */
const ABOUT_KUBECTL = /kubectl|kubeconfig|You can now use|what to do next/i;

export interface ToolOptions extends Pick<ExecOptions, 'env' | 'input'> {
  /** For output that is data, and may hold a key: none of it is shown or logged as progress. */
  quiet?: boolean;
}

/** The one way to run kind, k3d or minikube: each edits whatever KUBECONFIG names, so that is never the user's. */
export async function runTool(
  type: ToolType,
  site: Site,
  args: string[],
  activity: Activity,
  { env, input, quiet }: ToolOptions = {},
): Promise<string> {
  const program = await ensureTool(type, site.settings, activity);
  const show = (line: string): void => {
    const text = stripVTControlCharacters(line).replace(/^(INFO\[\d+\]|[^\p{L}\p{N}])+/u, '');
    if (text && !ABOUT_KUBECTL.test(text)) activity.progress(text.trim());
  };
  const result = await exec([program, ...args], {
    signal: activity.signal,
    input,
    env: { KUBECONFIG: kubeconfigPath(site.key), ...env },
    onLine: quiet ? undefined : show,
  });
  if (result.code !== 0) throw toolFailed([type, ...args], result);
  return result.stdout;
}

/** For looking, where there is nothing to report. */
export function silently(signal: AbortSignal): Activity {
  return { signal, progress: () => {}, warn: () => {} };
}
