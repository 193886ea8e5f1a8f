import { run } from './exec.ts';

/** Writes out the file systems that hold `paths`, so that what another program put there survives a power cut. */
export async function flushFileSystems(paths: string[], signal: AbortSignal): Promise<void> {
  await run(['sync', '-f', ...paths], { signal });
}
