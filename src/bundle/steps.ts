import { copyFile, readdir, rename, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { readAgent } from '../agent/live.ts';
import { awaitRegistration, currentPod, findAgentPod } from '../agent/registration.ts';
import type { LocalCluster } from '../distros/distro.ts';
import { k3s } from '../distros/k3s/k3s.ts';
import { installedRole } from '../distros/k3s/layout.ts';
import { serviceState } from '../distros/k3s/service.ts';
import { cachePath, isIntact } from '../download/cache.ts';
import { seedCache } from '../download/download.ts';
import { codeOf, SlipwayError, usageError } from '../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../engine/plan.ts';
import { removeTree } from '../host/delete.ts';
import { makeDirectory, removeFile } from '../host/files.ts';
import { nameOnNode } from '../host/image-name.ts';
import { cacheDirectory } from '../host/paths.ts';
import { digestOf, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { type Deployment, NODES, PODS, type Pod } from '../kube/objects.ts';
import { troubleWatcher } from '../kube/pod-trouble.ts';
import { podSelection } from '../kube/rollout.ts';
import { waitFor } from '../kube/watch.ts';
import { hasNoK3sPolicyPackage } from '../preflight/checks/platform.ts';
import type { Settings } from '../settings/table.ts';
import { type Bundle, type BundleFile, filesOf, unpack } from './open.ts';

const TIMEOUT_MS = 60 * 60_000;

/** The steps that let a k3s node use the bundle instead of downloading anything. */
export function bundleSteps(path: string, bundle: Bundle, site: LocalCluster): { unpack: Step; images: Step } {
  const { settings, facts } = site;
  requirePolicy(facts);
  const staging = join(cacheDirectory(), 'bundle');
  const directory = join(settings.dataDir, 'agent/images');
  const downloads = filesOf(bundle, 'download');
  // A node that stays on a different k3s version keeps the system images of that version.
  const images =
    settings.kubernetesVersion === bundle.k3s ? filesOf(bundle, 'system-images', 'image') : filesOf(bundle, 'image');
  const uncached = () => failing(downloads, ({ address, sha256 }) => isIntact(cachePath(address), sha256));
  const sizeThere = async (file: BundleFile) =>
    (await stat(join(directory, nameOf(file))).catch(() => undefined))?.size;
  const unplaced = () => failing(images, async (file) => (await sizeThere(file)) === file.size);

  const unpacking: Step = {
    id: 'bundle.unpack',
    title: 'Unpack the bundle',
    timeoutMs: TIMEOUT_MS,
    inspect: async () => doneIf((await unplaced()).length === 0 && (await uncached()).length === 0),
    async apply({ signal }) {
      const [forCache, forNode] = await Promise.all([uncached(), unplaced()]);
      await unpack(path, bundle, [...forCache, ...forNode], staging, signal);
      for (const { address, name, sha256 } of forCache) {
        await seedCache(address, join(staging, name), sha256);
        await removeFile(join(staging, name));
      }
    },
  };
  const placing: Step = {
    id: 'bundle.images',
    title: "Import the bundle's images into k3s",
    timeoutMs: TIMEOUT_MS,
    inspect: async () => doneIf((await unplaced()).length === 0),
    async apply(context) {
      const { signal, progress } = context;
      const role = installedRole();
      const isRunning = !!role && (await serviceState(role, signal)).active;
      // Every user's kubectl runs from the data directory.
      await makeDirectory(settings.dataDir);
      await makeDirectory(directory, { mode: 0o700 });
      for (const file of await unplaced()) {
        const staged = join(staging, file.name);
        // A running k3s imports the directory only after a delay, and a pod that started before that would run the old
        // build.
        if (isRunning && file.kind === 'image') {
          progress(`Importing ${file.image}`);
          await k3s.importImage(site, staged, context);
        }
        await place(file, staged, directory);
      }
      await removeTree(staging, 'own');
    },
  };
  return { unpack: unpacking, images: placing };
}

/**
 * The k3s install script would download the SELinux policy package. It differs by Linux distribution, so no bundle
 * contains it.
 */
function requirePolicy(facts: LocalCluster['facts']): void {
  const { selinux } = facts;
  if (installedRole() || selinux?.mode !== 'enforcing' || selinux.hasK3sPolicy || hasNoK3sPolicyPackage(facts)) return;
  throw usageError(
    'bundle-unsuitable',
    "SELinux is enforcing, and k3s's policy is not installed. Nothing was changed.",
    'Install the packages container-selinux and k3s-selinux, then run the same command.',
  );
}

/** The file name prefix is the same for all builds of one image name. */
function prefixOf(file: BundleFile): string {
  if (file.kind !== 'image') return 'slipway-k3s.';
  return `slipway-${file.image.replace(/^.*\//, '').replace(/\W/g, '-').slice(0, 60)}-${digestOf(file.image).slice(0, 8)}.`;
}

function nameOf(file: BundleFile): string {
  return `${prefixOf(file)}${file.sha256.slice(0, 16)}${file.kind === 'image' ? '.tar' : '.tar.zst'}`;
}

/** k3s imports the directory at every start, so an older build must be deleted, or the tag could point to it again. */
async function place(file: BundleFile, staged: string, directory: string): Promise<void> {
  const path = join(directory, nameOf(file));
  for (const name of await readdir(directory))
    if (name.startsWith(prefixOf(file))) await removeFile(join(directory, name));
  try {
    await rename(staged, path);
  } catch (error) {
    if (codeOf(error) !== 'EXDEV') throw error;
    await copyFile(staged, `${path}.partial`);
    await rename(`${path}.partial`, path);
    await removeFile(staged);
  }
}

async function failing<File>(files: File[], test: (file: File) => Promise<boolean>): Promise<File[]> {
  const failed: File[] = [];
  for (const file of files) if (!(await test(file))) failed.push(file);
  return failed;
}

const imageIdOf = (pod: Pod | undefined): string | undefined =>
  /sha256:\w+$/.exec(pod?.status?.containerStatuses?.[0]?.imageID ?? '')?.[0];

/**
 * Without a registry, a tag refers to the build that the node imported last, so this checks the image ID of the running
 * pod.
 */
export function agentBuildSteps(bundle: Bundle, cluster: Cluster, settings: Settings): Step[] {
  const { agent, agentImage, namespace } = settings;
  const held = filesOf(bundle, 'image').find(({ image }) => image === nameOnNode(agentImage));
  if (!agent || !held || agentImage.includes('@')) return [];
  const runsIt = (pod: Pod | undefined): boolean => [held.digest, ...held.aliases].includes(imageIdOf(pod) ?? '');

  const step: Step = {
    id: 'agent.build',
    title: "Verify that the agent runs the bundle's build",
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      const { deployment } = await readAgent(kube, namespace);
      return doneIf(!!deployment && runsIt(await findAgentPod(kube, deployment)));
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      const { deployment } = await readAgent(kube, namespace);
      if (!deployment) throw new Error("The agent's Deployment no longer exists");
      const first = await startedPod(kube, deployment, context);
      if (runsIt(first)) return;
      if (held.aliases.length === 0)
        return context.warn(
          'bundle.agent-build',
          "This bundle does not list its images' IDs, so the agent's build was not verified.",
        );
      const arch = (await kube.get(NODES, first.spec?.nodeName ?? ''))?.status?.nodeInfo?.architecture;
      if (arch && arch !== bundle.arch)
        return context.warn(
          'bundle.agent-build',
          `The agent runs on ${arch}, so a bundle for ${bundle.arch} cannot be used to verify its build.`,
        );

      context.progress('Restarting the agent, because its node may now have the new build');
      await removeAll(kube, [first]);
      const second = await startedPod(kube, deployment, context);
      if (settings.verify) await awaitRegistration(kube, deployment, context);
      if (runsIt(second)) return;
      const node = second.spec?.nodeName;
      throw new SlipwayError('bundle-not-on-node', `The agent does not run the bundle's build of ${agentImage}.`, {
        evidence: `On the node ${node} it is ${imageIdOf(second)}; the bundle's is ${held.digest}.`,
        fix: `Copy the bundle to ${node} and run \`slipway upgrade --bundle FILE\` there, then run the same command here.`,
      });
    },
  };
  return [step];
}

function startedPod(kube: Kube, deployment: Deployment, { progress }: Activity): Promise<Pod> {
  const troubleWith = troubleWatcher(kube);
  const started = async (pods: Pod[]): Promise<Pod | undefined> => {
    const pod = currentPod(deployment, pods);
    if (imageIdOf(pod)) return pod;
    progress((pod && (await troubleWith(pod))) ?? "The agent's pod is starting");
    return undefined;
  };
  return waitFor(kube, PODS, podSelection(deployment), started, { recheckMs: 1_000 });
}
