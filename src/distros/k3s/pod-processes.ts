import { readdir, readFile } from 'node:fs/promises';
import type { Activity } from '../../engine/step.ts';
import { pollUntil } from '../../engine/wait.ts';
import { requireUnmounted } from '../../host/delete.ts';
import { exec } from '../../host/exec.ts';
import { exists, pathsIn } from '../../host/files.ts';
import type { Site } from '../distro.ts';
import { killallScript } from './layout.ts';
import { scriptEnvironment } from './script-environment.ts';

interface Running {
  pid: number;
  parent: number;
  program: string;
}

/** Ends the pods of a k3s that has been stopped, which they outlive. */
export async function stopPods(site: Site, activity: Activity): Promise<void> {
  const { signal } = activity;
  const { dataDir } = site.settings;
  // Volumes first, and by us: k3s's script has no deadline, and older ones delete through a mount that stays.
  await requireUnmounted(await pathsIn('/var/lib/kubelet'), activity);
  await endShims(dataDir, signal);
  const env = { ...scriptEnvironment(site), K3S_DATA_DIR: dataDir };
  // Its exit code is only that of its last line, which fails on a host without ip6tables.
  if (await exists(killallScript())) await exec([killallScript()], { signal, env });
}

/**
 * Ends the shims that run from k3s's data folder, and the pods below them, and returns once they are gone.
 * k3s's own script looks for them in the text of `ps`, and misses them all if that folder's name has a space.
 */
async function endShims(dataDir: string, signal: AbortSignal): Promise<void> {
  await pollUntil(async () => {
    const all = await runningProcesses();
    const doomed = all.filter(
      ({ program }) => program.startsWith(`${dataDir}/data/`) && program.includes('/containerd-shim'),
    );
    for (const { pid } of doomed) doomed.push(...all.filter(({ parent }) => parent === pid));
    for (const { pid } of doomed.reverse()) {
      try {
        process.kill(pid, 'SIGKILL');
      } catch {
        // It has ended already.
      }
    }
    return doomed.length === 0;
  }, signal);
}

async function runningProcesses(): Promise<Running[]> {
  const pids = (await readdir('/proc')).filter((name) => /^\d+$/.test(name));
  const read = (pid: string, file: string): Promise<string> => readFile(`/proc/${pid}/${file}`, 'utf8').catch(() => '');
  return Promise.all(
    pids.map(async (pid) => ({
      pid: Number(pid),
      parent: Number(/^PPid:\s*(\d+)/m.exec(await read(pid, 'status'))?.[1]),
      program: (await read(pid, 'cmdline')).split('\0')[0] ?? '',
    })),
  );
}
