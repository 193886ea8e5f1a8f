// Finds the kubeconfig with which the user's own tools reach a cluster. Unlike `open.ts`, this never becomes root.

import { spawnSync } from 'node:child_process';
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { kubeconfigPath } from '../distros/containers/tool.ts';
import { ADMIN_KUBECONFIG, API_PORT, installedRole } from '../distros/k3s/layout.ts';
import { serviceState } from '../distros/k3s/service.ts';
import { keyOf } from '../distros/records.ts';
import { withTimeout } from '../engine/async.ts';
import type { Caller } from '../engine/caller.ts';
import { codeOf, SlipwayError, usageError } from '../engine/errors.ts';
import { which } from '../host/exec.ts';
import { inScratchDirectory, readText } from '../host/files.ts';
import { invokingUser, userBehindRoot } from '../host/user.ts';
import { Kube } from '../kube/client.ts';
import { Cluster } from '../kube/cluster.ts';
import { type ClusterAccess, kubeconfigFiles, loadKubeconfig, mergeKubeconfigs } from '../kube/kubeconfig.ts';
import type { Overrides } from '../settings/resolve.ts';
import { defaultKubeconfigs, givenNames, knownClusters, readEndpoint, refuseOtherAccounts } from './known.ts';
import { requireNamed } from './name.ts';
import { NOTHING_KNOWN } from './open.ts';
import { type ClusterRef, commandFor, isAmong, K3S, namesOf } from './select.ts';

const ANSWER_WITHIN_MS = 3_000;
const READ_WITHIN_MS = 10_000;

export interface Aim {
  access: ClusterAccess;
  /** True if the files are the user's own kubeconfig, and not a private copy of the admin kubeconfig. */
  isUsers: boolean;
  /** The error to report if the cluster is on this host and is unreachable. */
  down?: SlipwayError;
}

export function answers(access: ClusterAccess, signal: AbortSignal): Promise<boolean> {
  return Kube.connect(access)
    .then((kube) => kube.text({ path: '/version', signal: withTimeout(ANSWER_WITHIN_MS, signal), noRetry: true }))
    .then(Boolean, () => false);
}

/** Reads the settings that are stored in a cluster. */
export function settingsInCluster(access: ClusterAccess, signal: AbortSignal): Promise<Overrides> {
  const cluster = new Cluster('existing', access, NOTHING_KNOWN);
  return cluster.readWithin(READ_WITHIN_MS, signal, async () => (await cluster.receipt()).settings);
}

/**
 * Calls `work` with access to a cluster and a private temporary directory. Without `ref`, it uses the current context.
 */
export function withAim<T>(
  caller: Caller,
  ref: ClusterRef | undefined,
  work: (aim: Aim, directory: string) => Promise<T>,
): Promise<T> {
  return inScratchDirectory(async (directory) => {
    const { kubeconfig, context, name } = caller.settings;
    const isLocal = ref && ref.type !== 'existing';
    if (isLocal && (kubeconfig || context)) {
      const message = `The cluster type is ${ref.type}, and --context or --kubeconfig also selects a cluster.`;
      throw usageError('ambiguous-cluster', message, 'Pass only one of the two.');
    }
    const files = kubeconfig ? [kubeconfig] : (ref?.kubeconfig ?? (await defaultKubeconfigs()));
    const aim: Aim = isLocal
      ? await aimAtLocal(caller, ref, directory)
      : { access: { files, context: context ?? ref?.context }, isUsers: true };
    const names = ref ? [...namesOf(ref), context] : [];
    if (name && !isAmong(name, names)) {
      // Only root can read the name of this host's k3s from disk, so the name is read from the cluster.
      if (aim.down) throw aim.down;
      const own = givenNames(await settingsInCluster(aim.access, caller.signal));
      requireNamed(name, ref?.type ?? 'existing', [...own, ...names, (await loadKubeconfig(aim.access)).name]);
    }
    return work(aim, directory);
  });
}

async function aimAtLocal(caller: Caller, ref: ClusterRef, directory: string): Promise<Aim> {
  const { signal } = caller;
  const isK3s = ref.type === 'k3s';
  if (isK3s && installedRole() === 'worker') throw notAServer();
  const adminFile = isK3s ? ADMIN_KUBECONFIG : kubeconfigPath(keyOf(ref));
  const admin = await readText(adminFile).catch((error) => (codeOf(error) === 'EACCES' ? '' : Promise.reject(error)));
  const subject = isK3s ? 'k3s' : `The ${ref.type} cluster ${ref.name}`;
  const notRunning = async (problem: string, verb: string): Promise<SlipwayError> => {
    const hasOthers = (await knownClusters()).some((other) => keyOf(other) !== keyOf(ref));
    const fix = `Run \`${commandFor(ref, [verb], hasOthers)}\`, then run the same command.`;
    return new SlipwayError('cluster-not-running', `${subject} ${problem}.`, { fix });
  };
  if (admin === undefined) {
    if (!isK3s) await refuseOtherAccounts(keyOf(ref));
    throw await notRunning('has no kubeconfig on this host', 'install');
  }

  const entry = await (admin ? entryLike(ref, adminFile) : k3sEntry(signal));
  const access = entry ?? { files: [join(directory, 'admin')] };
  if (!entry) await writeFile(join(directory, 'admin'), admin || readWithSudo(caller), { mode: 0o600 });
  const isUp = isK3s ? (await serviceState('server', signal)).active : await answers({ files: [adminFile] }, signal);
  const down = isUp ? undefined : await notRunning(isK3s ? 'is not running' : 'is unreachable', 'start');
  return { access, isUsers: !!entry, down };
}

export function notAServer(): SlipwayError {
  return new SlipwayError('not-a-server', "This host is a k3s worker, which has no administrator's kubeconfig.", {
    fix: 'Run the command on a server. On a server, `slipway kubeconfig` creates a kubeconfig for other machines.',
  });
}

/** Lists the contexts that an install may have added for this cluster. Root does not use the sudo user's contexts. */
async function entriesOf(ref: ClusterRef): Promise<ClusterAccess[]> {
  if (userBehindRoot()) return [];
  const { home } = invokingUser();
  const listed = new Set([...kubeconfigFiles(home), join(home, '.kube/config')]);
  const files = [...listed].filter((file) => file !== ADMIN_KUBECONFIG);
  const { contexts } = await mergeKubeconfigs(files).catch(() => ({ contexts: [] }));
  return contexts.flatMap(({ name }) => (name.startsWith(`slipway-${keyOf(ref)}`) ? { files, context: name } : []));
}

/** The user's own context is preferred, since it has the namespace that they chose. */
async function entryLike(ref: ClusterRef, adminFile: string): Promise<ClusterAccess | undefined> {
  const identity = (access: ClusterAccess): Promise<string | undefined> =>
    loadKubeconfig(access).then(
      ({ server, ca, cert }) => `${server} ${ca} ${cert}`,
      () => undefined,
    );
  const wanted = await identity({ files: [adminFile] });
  for (const entry of await entriesOf(ref)) if (wanted && (await identity(entry)) === wanted) return entry;
  return undefined;
}

/** Finds a context for a user who cannot read k3s's kubeconfig. A context on a non-default port may be a tunnel. */
export async function k3sEntry(signal: AbortSignal): Promise<ClusterAccess | undefined> {
  const { active } = await serviceState('server', signal);
  for (const entry of await entriesOf(K3S)) {
    const endpoint = await readEndpoint(entry, undefined).catch(() => undefined);
    const isHere = endpoint?.isOnThisHost && endpoint.server.endsWith(`:${API_PORT}`);
    if (isHere && (!active || (await answers(entry, signal)))) return entry;
  }
  return undefined;
}

function readWithSudo({ prompts, note }: Caller): string {
  const { name } = invokingUser();
  note(`${name}'s kubeconfig has no working context for k3s: reading ${ADMIN_KUBECONFIG} with sudo.`);
  const sudo = which('sudo');
  // sudo reads the password from the terminal, so it consumes nothing from standard input.
  const args = [...(prompts ? [] : ['-n']), 'cat', ADMIN_KUBECONFIG];
  const result = sudo ? spawnSync(sudo, args, { stdio: ['ignore', 'pipe', 'pipe'], encoding: 'utf8' }) : undefined;
  if (result?.status === 0) return result.stdout;
  throw new SlipwayError('needs-root', `${name} has no context for this host's k3s, and cannot read its kubeconfig.`, {
    evidence: result ? result.stderr.trim() : 'sudo is not installed',
    fix: 'Run the command as a user who can use sudo. Or ask such a user for a file from `slipway kubeconfig`, and pass it with --kubeconfig.',
  });
}
