// Only the daemon on which a cluster was created can show that it was deleted, because no other daemon ever had it.

import { withTimeout } from '../../engine/async.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { isWaived } from '../../engine/findings.ts';
import { exec, lastLines } from '../../host/exec.ts';
import { describeDaemon, howToSelect } from '../../host/facts/daemon.ts';
import { Kube } from '../../kube/client.ts';
import { DAEMON_CHECK, remoteDaemon } from '../../preflight/checks/platform.ts';
import type { LocalCluster } from '../distro.ts';
import { type RecordedDaemon, recorded } from './record.ts';
import { runtimeOf, runtimeUnreachable } from './runtime.ts';
import { type ClusterTool, type FoundCluster, kubeconfigPath } from './tool.ts';

const ANSWER_WITHIN_MS = 3_000;

/** minikube may use a driver other than the host's container runtime. */
function isOnRuntime({ type }: ClusterTool, { settings, facts }: LocalCluster): boolean {
  return type !== 'minikube' || (settings.minikubeDriver ?? runtimeOf(facts)) === runtimeOf(facts);
}

export function daemonToRecord(tool: ClusterTool, site: LocalCluster): RecordedDaemon | undefined {
  const { runtime } = site.facts;
  return runtime && isOnRuntime(tool, site) ? { program: runtime.program, ...runtime.daemon } : undefined;
}

/**
 * A daemon may have several addresses. A daemon that was reset has the same address and a new ID, and has lost the
 * cluster.
 */
function isSame(noted: RecordedDaemon, now: RecordedDaemon | undefined): boolean {
  return noted.program === now?.program && (noted.address === now.address || (!!noted.id && noted.id === now.id));
}

/** Looks for a cluster. Throws if the current daemon cannot prove whether the cluster exists. */
export async function findOnItsDaemon(
  tool: ClusterTool,
  site: LocalCluster,
  signal: AbortSignal,
): Promise<FoundCluster | undefined> {
  const { runtime } = site.facts;
  const made = recorded(site);
  if (isWaived(DAEMON_CHECK, site.settings) || !(made?.daemon || isOnRuntime(tool, site)))
    return tool.find(site, signal);

  if (runtime?.state === 'remote' && !made) {
    const { message, fix = '' } = remoteDaemon(tool.type, runtime);
    throw new SlipwayError('runtime-remote', message, { fix });
  }
  if (made && (runtime?.state === 'stopped' || runtime?.state === 'forbidden')) {
    // The daemon may only have been slow to respond, as it is at boot.
    const { code, stderr } = await exec([runtime.program, 'ps', '--quiet'], { signal });
    if (code !== 0) throw runtimeUnreachable(runtime.program, lastLines(stderr));
  }
  const now = runtime && { program: runtime.program, ...runtime.daemon };
  if (made?.daemon && !isSame(made.daemon, now)) throw otherDaemon(tool, site, made.daemon);

  const found = await tool.find(site, signal);
  if (made?.daemon || !made?.finished || found?.containers[0] || found?.binds?.[0]) return found;
  // Slipway's first release did not record the daemon.
  if (!runtime || runtime.state === 'remote' || (!found && (await answers(site, signal))))
    throw otherDaemon(tool, site);
  return found;
}

function answers({ key }: LocalCluster, signal: AbortSignal): Promise<boolean> {
  return Kube.connect({ files: [kubeconfigPath(key)] })
    .then((kube) => kube.text({ path: '/version', signal: withTimeout(ANSWER_WITHIN_MS, signal), noRetry: true }))
    .then(Boolean, () => false);
}

function otherDaemon({ type }: ClusterTool, { name, facts }: LocalCluster, noted?: RecordedDaemon): SlipwayError {
  const { runtime } = facts;
  const program = noted?.program ?? runtimeOf(facts);
  const now = runtime
    ? `this run would use ${describeDaemon(runtime.program, runtime.daemon ?? {})}`
    : 'neither docker nor podman is on the PATH';
  const goBack =
    runtime?.program !== program
      ? `Put ${program} on the PATH`
      : noted || runtime.state === 'remote'
        ? `Run \`${howToSelect(program, noted)}\``
        : `Switch to the daemon that has the cluster (\`docker context ls\` lists Docker's)`;
  return new SlipwayError(
    'runtime-changed',
    `The ${type} cluster ${name} was created on ${noted ? describeDaemon(program, noted) : 'another daemon'}, but ${now}.`,
    {
      fix: `${goBack}, then run the same command. If that daemon no longer exists, pass --skip-check ${DAEMON_CHECK} to install or uninstall.`,
    },
  );
}
