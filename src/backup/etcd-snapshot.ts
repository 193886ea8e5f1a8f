import { binary } from '../distros/k3s/layout.ts';
import { run } from '../host/exec.ts';

export async function snapshotEtcd(dataDir: string, into: string, signal: AbortSignal): Promise<void> {
  await run([binary(), 'etcd-snapshot', 'save', '--name=slipway', `--data-dir=${dataDir}`, `--dir=${into}`], {
    signal,
  });
}
