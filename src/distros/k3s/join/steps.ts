import { dirname } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { pollUntil } from '../../../engine/async.ts';
import { doneIf, type Plan, parallel, type Step } from '../../../engine/plan.ts';
import { removeTree } from '../../../host/delete.ts';
import { removeFile, removeIfEmpty } from '../../../host/files.ts';
import { cacheDirectory, logDirectory, stateDirectory, volumeDirectory } from '../../../host/paths.ts';
import { condition, isTrue, type Node } from '../../../kube/objects.ts';
import { undoFixes } from '../../../preflight/undo.ts';
import { toRemember } from '../../../settings/resolve.ts';
import { type CreateSteps, type LocalCluster, MADE_CLUSTER } from '../../distro.ts';
import { dropInText, k3sQuirks } from '../config.ts';
import type { K3sConfig } from '../drop-in.ts';
import { nodeSteps } from '../k3s.ts';
import { JOIN_DROP_IN, JOIN_TOKEN_FILE, NODE_IDENTITY_DIRECTORY, type Role, serviceFile } from '../layout.ts';
import { present } from '../ownership.ts';
import { readDeletionSet, removalSteps } from '../removal.ts';
import { followServiceLog, stopService } from '../service.ts';
import { knownStartError } from '../start.ts';
import { kubeletCertificate, ownNode } from './membership.ts';

/** What a host needs in order to join. A host that is already a member needs none of this. */
export interface Admission {
  token: string;
  /** For a server: the options that must be the same as on the other servers. */
  options: K3sConfig;
  /** The cluster rejects this host's certificate, because it has expired or its Node was deleted. */
  again: boolean;
}

type JoinSteps = CreateSteps & { forget?: Step; ready: Step; remember: Step };

export function joinSteps(site: LocalCluster, role: Role, admission?: Admission): JoinSteps {
  const files = admission && {
    [JOIN_TOKEN_FILE]: `${admission.token}\n`,
    [JOIN_DROP_IN]: dropInText({ server: site.settings.server, 'token-file': JOIN_TOKEN_FILE, ...admission.options }),
  };
  return {
    ...nodeSteps(site, { role, files, ...k3sQuirks(site.facts, site.settings, role) }),
    forget: admission?.again ? forgetStep(site, role) : undefined,
    ready: nodeReadyStep(site, role, admission ? Date.now() : 0),
    remember: rememberJoinStep(site, role),
  };
}

function forgetStep({ settings }: LocalCluster, role: Role): Step {
  return {
    id: 'node.forget',
    title: 'Remove the kubelet certificate that the cluster refuses',
    async apply({ signal }) {
      await stopService(role, signal);
      await removeFile(kubeletCertificate(settings));
    },
  };
}

/** A Node from an earlier join still shows Ready for a while, so only a heartbeat after `since` is accepted. */
export function nodeReadyStep({ settings }: LocalCluster, role: Role, since: number): Step {
  const isReady = (node: Node | 'absent' | undefined): boolean => {
    if (typeof node !== 'object' || !isTrue(node, 'Ready')) return false;
    const reported = node.status?.conditions?.find(({ type }) => type === 'Ready')?.lastHeartbeatTime;
    return Date.parse(String(reported)) + 1_000 > since;
  };
  return {
    id: 'node.ready',
    title: `Wait until the node ${settings.nodeName} is Ready`,
    bookkeeping: true,
    inspect: async ({ signal }) => doneIf(isReady(await ownNode(role, settings, signal))),
    async apply({ signal, progress }) {
      const logged = await followServiceLog(role);
      const look = async (): Promise<boolean> => {
        const node = await ownNode(role, settings, signal);
        if (isReady(node)) return true;
        const fault = typeof node !== 'object' && knownStartError(await logged(signal));
        if (fault) throw fault;
        progress(
          (typeof node === 'object' && condition(node, 'Ready')?.message) || 'The node has not registered',
          'raw',
        );
        return false;
      };
      await pollUntil(look, signal, 500);
    },
  };
}

function rememberJoinStep({ receipt, settings }: LocalCluster, role: Role): Step {
  const remembered = toRemember(settings, 'host');
  return {
    id: 'settings.remember',
    title: 'Remember the settings',
    inspect: async () => doneIf(isDeepStrictEqual(receipt.settings, remembered)),
    apply: async () => void (await Promise.all([receipt.identify({ role }), receipt.remember(remembered)])),
  };
}

/** k3s and its kubelet create these directories, and k3s's own uninstall script does not delete them. */
const LEFT_BY_K3S = ['/var/log/pods', '/var/log/containers', '/usr/libexec/kubernetes'];

interface Rollback {
  steps(): Plan;
  /** Removes Slipway's own files after the steps. An interrupted download can be kept, so that it can be resumed. */
  finish(options: { keepDownloads: boolean }): Promise<void>;
}

/** Records the host's state before a join, so that a failed join can be rolled back. */
export async function prepareRollback(site: LocalCluster): Promise<Rollback> {
  const { receipt, key } = site;
  const traces = [NODE_IDENTITY_DIRECTORY, logDirectory(), cacheDirectory(), ...LEFT_BY_K3S];
  const before = await present(traces);
  const removeFiles: Step = {
    id: 'undo.files',
    title: 'Remove the files that the join wrote',
    async apply() {
      for (const { id } of receipt.made('file')) await removeFile(id);
      await removeIfEmpty(`${serviceFile(receipt.cluster.role ?? 'worker')}.d`);
    },
  };
  return {
    steps() {
      const k3s = receipt.find(MADE_CLUSTER, key) && removalSteps(site, () => readDeletionSet(site));
      return [k3s?.stop, k3s?.delete, parallel(...undoFixes(receipt)), removeFiles];
    },
    async finish({ keepDownloads }) {
      await receipt.discard();
      const recorded = traces.filter((path) => !before.includes(path) && (path !== cacheDirectory() || !keepDownloads));
      for (const path of recorded) await removeTree(path, { recorded });
      const volumes = volumeDirectory(key);
      for (const directory of [volumes, dirname(volumes), stateDirectory(), dirname(NODE_IDENTITY_DIRECTORY)]) {
        await removeIfEmpty(directory);
      }
    },
  };
}
