import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { pollUntil, whileWatching } from '../../../engine/async.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf } from '../../../engine/plan.ts';
import { yamlText } from '../../../engine/yaml.ts';
import type { Kube } from '../../../kube/client.ts';
import { findDrift } from '../../../kube/helm/manifest.ts';
import { findRelease, manifestOf, SCOPE_LABEL } from '../../../kube/helm/release.ts';
import { CLAIMS, isTrue, PODS, type Pod } from '../../../kube/objects.ts';
import { troubleOf } from '../../../kube/pod-trouble.ts';
import { unreadyWorkloads } from '../../../kube/rollout.ts';
import type { AppStep, AppStepContext, CheckContext } from '../../framework/app.ts';
import { APP_LABEL, entryOf, releaseEntry } from '../../framework/inventory.ts';
import { readLogs } from '../../framework/parts/wait.ts';
import {
  CHECK_SCRIPT,
  DEPLOY_PATH,
  DEPLOY_SCRIPT,
  environmentOf,
  fingerprint,
  imagesToStage,
  type NvkeSite,
  runVendor,
  withSiteFlags,
} from './site.ts';

const ID = 'deploy';
/** The vendor's script allows each of its Helm items a quarter of an hour. */
const DEPLOY_WITHIN_MS = 2 * 3_600_000;
const LOOK_EVERY_MS = 2_000;

/** Runs the vendor's deploy script if its inputs have changed or one of its releases is unhealthy. */
export function deploy(site: NvkeSite): AppStep {
  const { values, checkout } = site;
  const valuesFiles = values.valuesFor.filter((each) => each.values);
  const parameters = (): unknown => [
    environmentOf(site),
    site.stack,
    valuesFiles.map((each) => [each.item, each.values]),
    fingerprint(values.checkout, [values.sitespec, values.release, values.spireCaCert, values.spireCaKey]),
  ];
  // An uninstall never removes SPIRE, since Cluster API's patched controllers cannot start without it.
  const entries = checkout.releases
    .filter(({ item }) => !item.startsWith('spire'))
    .map((each) => releaseEntry(ID, each));

  return {
    id: ID,
    title: 'Deploy the management plane',
    timeoutMs: DEPLOY_WITHIN_MS,
    entries: async () => entries,
    inspect: async (context) =>
      doneIf(
        context.record.tracks(entries) && context.record.isMarked(ID, parameters()) && (await isHealthy(site, context)),
      ),
    async apply(context) {
      const { record } = context;
      await record.mark(ID, 'begun');
      await record.track(entries);
      await withDeployCommand(site, context, [], (argv) => runWatched(site, argv, context)).finally(() =>
        trackDatabase(site, context).catch(() => {}),
      );
      await record.mark(ID, parameters());
    },
    async explain(error, kube) {
      if (error.code !== 'command-failed' && error.code !== 'timed-out') return undefined;
      const collect = `${CHECK_SCRIPT} --kubeconfig FILE --diagnostics`;
      return (
        (await explainDeploy(kube, site, error)) ??
        new SlipwayError('nvke-deploy-failed', `${DEPLOY_SCRIPT} did not finish.`, {
          evidence: error.evidence,
          fix: `Fix the error above, then run the same command. \`${collect}\` collects events and logs.`,
        })
      );
    },
  };
}

/** Calls `work` with the deploy script's command line. The files that it names are deleted when `work` returns. */
export function withDeployCommand<T>(
  site: NvkeSite,
  context: CheckContext,
  more: string[],
  work: (argv: string[]) => Promise<T>,
): Promise<T> {
  const { checkout, valuesFor } = site.values;
  const { timeout } = context.settings;
  return withSiteFlags(site, context, async (flags, directory) => {
    for (const [index, { item, values }] of valuesFor.filter((each) => each.values).entries()) {
      const file = join(directory, `${index}-${item}.yaml`);
      await writeFile(file, yamlText(values), { mode: 0o600 });
      flags.push('--values-for', `${item}=${file}`);
    }
    if (timeout) flags.push('--timeout', `${Math.ceil(timeout / 1000)}s`);
    const script = [join(checkout, DEPLOY_SCRIPT), 'install', '--deploy-path', DEPLOY_PATH];
    // The arguments after `--` are passed to Helm. The label lets an uninstall detect that Slipway installed a release.
    return work([...script, ...flags, ...more, '--', `--labels=${SCOPE_LABEL}=cluster`]);
  });
}

async function isHealthy({ checkout }: NvkeSite, { kube }: AppStepContext): Promise<boolean> {
  const states = checkout.releases.map(async (release) => {
    const installed = await findRelease(kube, release);
    if (installed?.status !== 'deployed') return false;
    const objects = manifestOf(installed).filter(({ kind }) => kind !== 'Job');
    return [...(await findDrift(kube, objects)), ...(await unreadyWorkloads(kube, objects))].length === 0;
  });
  return (await Promise.all(states)).every(Boolean);
}

/**
 * Stops the script at an error on which Helm would wait 15 minutes. Existing pods are ignored: the script may fix them.
 */
async function runWatched(site: NvkeSite, argv: string[], context: AppStepContext): Promise<void> {
  const { kube } = context;
  const older = new Set((await unreadyPods(kube, site)).map(({ metadata }) => metadata.uid));
  const look = async (): Promise<SlipwayError | undefined> => {
    const pods = (await unreadyPods(kube, site)).filter(({ metadata }) => !older.has(metadata.uid));
    return findPodError(kube, site, pods);
  };
  await whileWatching(
    context.signal,
    (signal) => runVendor(site, argv, { ...context, signal }),
    async (signal) => Promise.reject(await pollUntil(() => look().catch(() => undefined), signal, LOOK_EVERY_MS)),
  );
}

/**
 * A StatefulSet's PVCs are in no manifest. They are recorded here, so an uninstall keeps them and a purge deletes them.
 */
async function trackDatabase({ checkout: { database } }: NvkeSite, { kube, record }: AppStepContext): Promise<void> {
  const labels = `app.kubernetes.io/instance=${database.name}`;
  const claims = await kube.list(CLAIMS, { namespace: database.namespace, labels });
  await record.track(claims.map((claim) => entryOf(ID, claim)));
  for (const claim of claims) await kube.patch(claim, { metadata: { labels: { [APP_LABEL]: record.owner } } });
}

/** The pods of NVKE's releases that are neither ready nor finished. */
async function unreadyPods(kube: Kube, { checkout }: NvkeSite): Promise<Pod[]> {
  const namespaces = [...new Set(checkout.releases.map(({ namespace }) => namespace))];
  const pods = (await Promise.all(namespaces.map((namespace) => kube.list(PODS, { namespace })))).flat();
  return pods.filter(
    (pod) => !pod.metadata.deletionTimestamp && pod.status?.phase !== 'Succeeded' && !isTrue(pod, 'Ready'),
  );
}

/** Finds an error in these pods that waiting will not fix. */
async function findPodError(kube: Kube, site: NvkeSite, pods: Pod[]): Promise<SlipwayError | undefined> {
  for (const pod of pods) {
    const podError = unstagedImage(site, pod) ?? errorInLog(pod, await readPodLog(kube, pod));
    if (podError) return podError;
  }
  return undefined;
}

function unstagedImage({ stack, values }: NvkeSite, pod: Pod): SlipwayError | undefined {
  const trouble = troubleOf(pod)?.error;
  const image = Object.values(imagesToStage(stack, values)).find((name) => trouble?.message.includes(name));
  if (trouble?.code !== 'image-pull-failed' || !image) return undefined;
  return new SlipwayError('nvke-image-not-staged', `The node ${pod.spec?.nodeName} does not have ${image}.`, {
    evidence: trouble.evidence,
    fix: "The image must be in the k8s.io namespace of every node's containerd. List every node in --set nodes, or omit that input, and run the same command.",
  });
}

/** Temporal's schema job does its work in init containers. */
function readPodLog(kube: Kube, pod: Pod): Promise<string> {
  const containers = [...(pod.spec?.initContainers ?? []), ...(pod.spec?.containers ?? [])];
  return readLogs(kube, [{ ...pod, spec: { containers } }]);
}

function errorInLog({ metadata }: Pod, log: string): SlipwayError | undefined {
  const lineWith = (shape: RegExp): string | undefined => log.split('\n').find((line) => shape.test(line));
  const refused = lineWith(/password authentication failed/);
  if (refused) {
    return new SlipwayError('nvke-database-password', `The database rejects the password of ${metadata.name}.`, {
      evidence: refused,
      fix: 'Set the password that the database was created with, and pass --skip-check nvke.database-password.',
    });
  }
  const mismatch = metadata.name.includes('spire') ? lineWith(/checksums? (mismatch|did not match)/i) : undefined;
  if (!mismatch) return undefined;
  const message = `${metadata.name} rejects its attestor, which was built for another architecture.`;
  return new SlipwayError('nvke-architecture', message, {
    evidence: mismatch,
    fix: 'Use nodes of one architecture, each labelled with the correct architecture, then run the same command.',
  });
}

/** Finds why the deploy script failed, from its output or from the state of the cluster. */
async function explainDeploy(kube: Kube, site: NvkeSite, error: SlipwayError): Promise<SlipwayError | undefined> {
  const { evidence = '' } = error;
  if (site.values.release && /render failed/.test(evidence) && /linux\/(amd64|arm64)/.test(evidence)) {
    return new SlipwayError('nvke-release-refused', "The release has no artifact for the nodes' architecture.", {
      evidence,
      fix: 'Use another release, or pass --set release= to unset the file and stage the images instead.',
    });
  }
  const podError = await findPodError(kube, site, await unreadyPods(kube, site));
  if (podError) return podError;
  const namespaces = site.checkout.releases.map(({ namespace }) => namespace);
  const claim = (await kube.list(CLAIMS)).find(
    ({ metadata, status }) => status?.phase === 'Pending' && namespaces.includes(metadata.namespace ?? ''),
  );
  if (!claim) return undefined;
  const { namespace, name } = claim.metadata;
  return new SlipwayError('nvke-claim-pending', `The PVC ${namespace}/${name} has no volume.`, {
    evidence,
    fix: 'Make one StorageClass the default, and check that its provisioner is running. Then run the same command.',
  });
}
