import { exec } from '../../host/exec.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { runtime, runtimeOf } from './runtime.ts';

const COPY = 'test -e "$2" || { rm -rf "$2.partial" && cp -a "$1" "$2.partial" && mv "$2.partial" "$2"; }';

/** Copies a folder within the first of these nodes that has it, as root, so that its files keep their owners. */
export async function copyInNode(
  facts: HostFacts,
  nodes: string[],
  from: string,
  to: string,
  signal: AbortSignal,
): Promise<void> {
  for (const node of nodes) {
    if ((await exec([runtimeOf(facts), 'exec', node, 'sh', '-c', 'test -e "$1"', 'test', from], { signal })).code !== 0)
      continue;
    await runtime(facts, ['exec', node, 'sh', '-c', COPY, 'copy', from, to], { signal });
    return;
  }
}
