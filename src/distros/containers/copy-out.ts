import type { HostFacts } from '../../host/facts/types.ts';
import { runtime } from './runtime.ts';

const COPY = `test -e "$1" || exit 0
rm -rf "$2.partial" && cp -a "$1" "$2.partial" && rm -rf "$2" && mv "$2.partial" "$2" && echo copied`;

/**
 * Copies a folder within the first of these nodes that has it, as root, so that its files keep their owners.
 * Returns whether any had it, and throws if one cannot be asked.
 */
export async function copyInNode(
  facts: HostFacts,
  nodes: string[],
  from: string,
  to: string,
  signal: AbortSignal,
): Promise<boolean> {
  for (const node of nodes) {
    if (await runtime(facts, ['exec', node, 'sh', '-c', COPY, 'copy', from, to], { signal })) return true;
  }
  return false;
}
