import { lstat, realpath, rm } from 'node:fs/promises';
import { sep } from 'node:path';
import { codeOf, SlipwayError } from '../../engine/errors.ts';
import { exec, lastLines, shellQuote } from '../../host/exec.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { exists, ifPresent, readText } from '../../host/files.ts';
import { stateFolder } from '../../host/paths.ts';
import { runtime, runtimeOf } from './runtime.ts';

/** Only images that are known to hold `find` are given the user's data, as root. */
const TRUSTED_IMAGE = /(^|\/)(kindest\/node|rancher\/k3s|kicbase(\/stable)?|busybox|alpine|debian|ubuntu):/;
const TARGET = '/slipway-erase';

/** The arguments of `find` that empty a folder without following a link or entering another file system. */
export const emptying = (folder: string): string[] => [folder, '-xdev', '-mindepth', '1', '-delete'];

/** `-xdev` cannot tell a bind mount from a folder, so the mount table is read first. */
export async function refuseMounts(path: string): Promise<void> {
  const folder = await realpath(path);
  const mounted = ((await readText('/proc/self/mountinfo')) ?? '')
    .split('\n')
    .map((line) =>
      (line.split(' ')[4] ?? '').replace(/\\([0-7]{3})/g, (_, code) => String.fromCharCode(Number.parseInt(code, 8))),
    )
    .find((point) => point === folder || point.startsWith(`${folder}${sep}`));
  if (mounted === undefined) return;
  throw new SlipwayError('mount-in-the-way', `${path} was not erased, because something is mounted at ${mounted}.`, {
    fix: `Unmount it with \`sudo umount ${shellQuote(mounted)}\`, then run the same command.`,
  });
}

/**
 * Removes a folder under Slipway's state folder, also where pods have left files that belong to root. Those go through
 * a throwaway container of an image that is here already: `image`, or else a node image or a common base image.
 */
export async function removeAsRoot(path: string, facts: HostFacts, signal: AbortSignal, image?: string): Promise<void> {
  const entry = await ifPresent(lstat(path));
  if (!entry) return;
  if (!entry.isDirectory()) return rm(path);
  const folder = await realpath(path);
  if (!path.startsWith(`${stateFolder()}${sep}`) || path.split(sep).includes('..')) {
    throw new Error(`${path} is not in Slipway's state folder`);
  }
  await refuseMounts(folder);
  await rm(folder, { recursive: true, force: true }).catch((error) => {
    if (!['EACCES', 'EPERM', 'ENOTEMPTY'].includes(codeOf(error) ?? '')) throw error;
  });
  if (!(await exists(folder))) return;

  let evidence = 'No container runtime with a node image or a base image is at hand.';
  for (const candidate of await localImages(facts, signal, image)) {
    const confined = ['--rm', '--pull=never', '--network=none', '--user=0', '--security-opt=label=disable'];
    const argv = ['run', ...confined, `--volume=${folder}:${TARGET}`, '--entrypoint=find', candidate];
    const { code, stderr } = await exec([runtimeOf(facts), ...argv, ...emptying(TARGET)], { signal });
    if (code === 0) return rm(folder, { recursive: true });
    evidence = lastLines(stderr);
  }
  throw new SlipwayError('erase-needs-root', `${path} holds files of another user, which could not be erased.`, {
    evidence,
    fix: `Run \`sudo rm -rf ${shellQuote(folder)}\`, then the same command.`,
  });
}

async function localImages(facts: HostFacts, signal: AbortSignal, preferred?: string): Promise<string[]> {
  if (facts.runtime?.state !== 'running') return [];
  // By ID, since an image that was pulled by its digest has no tag.
  const listed = await runtime(facts, ['images', '--format', '{{.ID}} {{.Repository}}:{{.Tag}}'], { signal });
  const trusted = listed
    .split('\n')
    .map((line) => line.split(' '))
    .filter(([, name = '']) => TRUSTED_IMAGE.test(name))
    .map(([id = '']) => id);
  return [...new Set([...(preferred ? [preferred] : []), ...trusted])];
}
