import { download } from '../../download/download.ts';
import { k3sArtifacts, resolveK3sVersion } from '../../download/k3s.ts';
import { once } from '../../engine/async.ts';
import { type Activity, doneIf, rawOutput, type Step } from '../../engine/plan.ts';
import { run } from '../../host/exec.ts';
import { filesAre, makeDirectory, placeProgram, placeText, putFiles } from '../../host/files.ts';
import { flushFileSystems } from '../../host/move.ts';
import { volumeDirectory } from '../../host/paths.ts';
import { CLUSTER_STARTED, type CreateSteps, type Distro, type LocalCluster } from '../distro.ts';
import { kubectlScriptStep } from '../user-kubectl.ts';
import { expiredCertificate } from './certificates/dates.ts';
import { configFiles, k3sQuirks, type NodeSpec, whyTraefikStays } from './config.ts';
import { isLabelled, label, mayNeedLabels } from './labels.ts';
import {
  ADMIN_KUBECONFIG,
  binary,
  binDirectory,
  installedRole,
  type Role,
  serviceDropIn,
  serviceFile,
  usesOpenRc,
} from './layout.ts';
import { marksStep } from './node-marks.ts';
import { checkOptions } from './option-checks.ts';
import { configuredCapabilities } from './own-settings.ts';
import { isOurK3s, recordPriorState } from './ownership.ts';
import { k3sPuller } from './prefetch.ts';
import { planRemoval } from './removal.ts';
import { describeRestart, pendingChanges } from './restart-reason.ts';
import { scriptEnvironment } from './script-environment.ts';
import { isHeldAtBoot, releaseAtBoot, serviceState } from './service.ts';
import { restartK3s, serverWatch, startTimeoutMs } from './start.ts';
import { startK3sStep, stopK3sStep } from './stop-start.ts';
import { unappliedFiles } from './unapplied.ts';

export const K3S_DOWNLOADED = 'k3s.download';
const K3S_INSTALLED = 'k3s.install';
export const DOWNLOAD_TIMEOUT_MS = 30 * 60_000;

export const k3s: Distro = {
  type: 'k3s',
  capabilities: { ingress: true, metricsServer: true, loadBalancer: true },
  configuredCapabilities,
  kubeconfigPath: () => ADMIN_KUBECONFIG,

  async state(_site, signal) {
    const role = installedRole();
    if (!role) return 'absent';
    return (await serviceState(role, signal)).active ? 'running' : 'stopped';
  },

  isOurs: isOurK3s,

  create: (site) => nodeSteps(site, { role: 'server', ...k3sQuirks(site.facts, site.settings, 'server') }),

  stop: stopK3sStep,
  start: startK3sStep,
  startWatch: serverWatch,
  imagePuller: k3sPuller,

  async importImage(_site, archive, { signal }) {
    await run([binary(), 'ctr', '--namespace', 'k8s.io', 'images', 'import', archive], { signal });
  },

  remove: planRemoval,
};

interface K3sFiles {
  version: string;
  binary: string;
  script: string;
}

/** Installs k3s on this host in either role, and starts it. A k3s that Slipway did not install is only started. */
export function nodeSteps(site: LocalCluster, node: NodeSpec): CreateSteps {
  const { receipt, settings } = site;
  const files = once((activity: Activity) => downloadK3s(site, activity));
  const changes: string[] = [];
  const isInstalled = (): boolean => installedRole() === node.role && !receipt.isUnfinished(K3S_INSTALLED);
  return {
    check: (scope, signal) => checkOptions(site, node, scope, signal),
    marks: installedRole() === 'server' ? marksStep(site) : undefined,
    download: {
      id: K3S_DOWNLOADED,
      kind: 'download',
      title: `Download k3s ${settings.kubernetesVersion}`,
      timeoutMs: DOWNLOAD_TIMEOUT_MS,
      inspect: async () => doneIf(isInstalled()),
      apply: async (context) => void (await files(context)),
    },
    configure: configStep(site, node, changes),
    install: {
      id: K3S_INSTALLED,
      title: 'Install k3s with its own script',
      inspect: async () => doneIf(isInstalled()),
      async apply(context) {
        const downloaded = await files(context);
        await placeProgram(downloaded.binary, binary());
        if (!usesOpenRc()) await orderAfterTimeSync(site, node.role);
        await run(['sh', downloaded.script, node.role === 'server' ? 'server' : 'agent'], {
          signal: context.signal,
          onLine: rawOutput(context),
          env: {
            ...scriptEnvironment(site),
            ...node.installEnv,
            INSTALL_K3S_VERSION: downloaded.version,
            INSTALL_K3S_BIN_DIR: binDirectory(),
            INSTALL_K3S_SKIP_DOWNLOAD: 'binary',
            INSTALL_K3S_SKIP_START: 'true',
          },
        });
        // The receipt will now record that the script's files exist, and no later run rewrites them, so they must be on
        // disk.
        await flushFileSystems([binDirectory(), serviceFile(node.role)], context.signal);
      },
    },
    kubectl: node.role === 'server' ? kubectlScriptStep(site) : undefined,
    start: {
      id: CLUSTER_STARTED,
      timeoutMs: startTimeoutMs(settings),
      title: mayNeedLabels(site) ? "Label k3s's files for SELinux, and start k3s" : 'Start k3s',
      inspect: async ({ signal }) =>
        doneIf(
          !receipt.isUnfinished(CLUSTER_STARTED) &&
            !isHeldAtBoot(receipt) &&
            (await serviceState(node.role, signal)).active &&
            (await isLabelled(site, signal)) &&
            !((await expiredCertificate(node.role, settings)) && (await isOurK3s(site))),
        ),
      describe: ({ signal }) => describeRestart(node.role, changes, signal),
      async apply(context) {
        await label(site, node.role, context);
        await releaseAtBoot(receipt, node.role, context.signal);
        await restartK3s(node.role, context);
      },
    },
  };
}

async function downloadK3s({ settings, facts }: LocalCluster, activity: Activity): Promise<K3sFiles> {
  const version = await resolveK3sVersion(settings.kubernetesVersion ?? 'stable', settings, activity.signal);
  const artifacts = k3sArtifacts(version, facts.arch);
  const [program, script] = await Promise.all([
    download(artifacts.binary, settings, activity),
    download(artifacts.script, settings, { ...activity, progress: () => {} }),
  ]);
  return { version, binary: program, script };
}

/** Certificates that are created or checked at boot before the clock is set can appear to be not yet valid. */
async function orderAfterTimeSync({ receipt }: LocalCluster, role: Role): Promise<void> {
  const path = serviceDropIn(role);
  await receipt.record({ kind: 'file', id: path, scope: 'cluster' });
  await placeText(path, '[Unit]\nAfter=time-sync.target\n', 0o644);
}

/** It fills `changes` with what the next start of k3s will apply. */
function configStep(site: LocalCluster, node: NodeSpec, changes: string[]): Step {
  const { receipt, key } = site;
  const usual = configFiles(site, node);
  const files = once(async ({ signal, warn }: Activity) => {
    const reason = await whyTraefikStays(site, signal);
    if (!reason) return usual;
    warn('k3s.traefik', `k3s's own Traefik stays enabled beside the agent's, since ${reason}.`);
    return configFiles({ ...site, settings: { ...site.settings, autoInstall: false } }, node);
  });
  return {
    id: 'k3s.config',
    title: 'Configure k3s',
    async inspect(context) {
      if (installedRole() && !(await isOurK3s(site)))
        return { skip: 'it was not installed by Slipway, and keeps its own options' };
      if ((await filesAre(await files(context))) && (await unappliedFiles(context.signal)).length === 0) return 'done';
      changes.splice(0, changes.length, ...(await pendingChanges(node.role, await files(context), context.signal)));
      return 'needed';
    },
    async apply(context) {
      await recordPriorState(site, node.role);
      // k3s reads its files only at startup, so the pending restart is recorded in case this run is killed.
      await receipt.begin(CLUSTER_STARTED);
      await makeDirectory(volumeDirectory(key), { mode: 0o700 });
      const hasNewUnit = (await unappliedFiles(context.signal)).some((path) => path.includes('/systemd/'));
      if (hasNewUnit) await run(['systemctl', 'daemon-reload'], { signal: context.signal });
      await putFiles(await files(context));
    },
  };
}
