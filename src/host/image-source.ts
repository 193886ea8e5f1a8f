// Provides the archive for `image import` when its argument is not a file.

import { createWriteStream } from 'node:fs';
import { open } from 'node:fs/promises';
import { pipeline } from 'node:stream/promises';
import { SlipwayError } from '../engine/errors.ts';
import { commandFailed, type ExecOptions, type ExecResult, exec, lastLines, which } from './exec.ts';
import { exists } from './files.ts';
import { asUser, userBehindRoot } from './user.ts';
import { usersVariables } from './users-variables.ts';

/** These variables select a user's own daemon or image store. */
const STORE_VARIABLES =
  'DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_TLS_VERIFY DOCKER_CERT_PATH CONTAINER_HOST CONTAINER_CONNECTION XDG_RUNTIME_DIR XDG_DATA_HOME XDG_CONFIG_HOME';

export interface ImageStore {
  /** A text such as "dev's docker". */
  description: string;
  run(args: string[], options: ExecOptions): Promise<ExecResult>;
}

/**
 * Under sudo, the invoking user's stores come first, because rootless Docker or Podman has different images from
 * root's.
 */
async function imageStores(): Promise<ImageStore[]> {
  const programs = ['docker', 'podman'];
  const own = programs
    .filter(which)
    .map(
      (program): ImageStore => ({ description: program, run: (args, options) => exec([program, ...args], options) }),
    );
  const user = userBehindRoot();
  if (!user) return own;
  const runtimeDirectory = `/run/user/${user.uid}`;
  const variables = {
    ...((await exists(runtimeDirectory)) && { XDG_RUNTIME_DIR: runtimeDirectory }),
    ...(await usersVariables(STORE_VARIABLES.split(' '))),
  };
  const theirs = programs.map(
    (program): ImageStore => ({
      description: `${user.name}'s ${program}`,
      run(given, options) {
        const { command, args, env } = asUser(user, [program, ...given], variables);
        return exec([command, ...args], { ...options, env, cwd: '/' });
      },
    }),
  );
  return [...theirs, ...own];
}

/** Finds the first store that has the image, without pulling. `typed` is the name as the user wrote it. */
export async function findImageStore(image: string, typed: string, signal: AbortSignal): Promise<ImageStore> {
  const refusals: string[] = [];
  for (const store of await imageStores()) {
    const { code, stderr } = await store.run(['image', 'inspect', '--format', '{{.Id}}', image], { signal });
    if (code === 0) return store;
    if (code !== 127) refusals.push(`${store.description}: ${lastLines(stderr, 1)}`);
  }
  const hasRuntime = refusals.length > 0;
  const message = hasRuntime
    ? `There is no file ${typed}, and neither Docker nor Podman has the image ${image}.`
    : `There is no file ${typed}, and this host has no Docker or Podman to export an image from.`;
  throw new SlipwayError('image-not-found', message, {
    evidence: refusals.join('\n') || undefined,
    fix: hasRuntime
      ? `Build or pull it, so that \`docker image inspect ${image}\` works, then run the same command.`
      : `Send it from a machine that has it: \`docker save ${image} | ssh HOST slipway image import -\`.`,
  });
}

export async function saveImage(store: ImageStore, image: string, file: string, signal: AbortSignal): Promise<void> {
  const output = await open(file, 'w', 0o600);
  const result = await store.run(['save', image], { signal, stdoutFd: output.fd }).finally(() => output.close());
  if (result.code !== 0) throw commandFailed([...store.description.split(' ').slice(-1), 'save', image], result);
}

export function saveStandardInput(file: string, signal: AbortSignal): Promise<void> {
  return pipeline(process.stdin, createWriteStream(file, { mode: 0o600 }), { signal });
}
