import { access, constants, stat } from 'node:fs/promises';
import { join } from 'node:path';
import { type K3sBackup, type VerifiedBackup, verifyBackup } from '../../backup/format.ts';
import { dataSteps, dropStaging, WAITS_FOR_DATA } from '../../backup/restore/data-steps.ts';
import { requireFittingHost, settingsToRestore } from '../../backup/restore/restore-check.ts';
import { AGENT_BACK, NODE_BACK, ontoFreshHost, settleSteps } from '../../backup/restore/settle-steps.ts';
import type { Site } from '../../distros/distro.ts';
import { installedRole } from '../../distros/k3s/layout.ts';
import { replaceK3sSteps } from '../../distros/k3s/upgrade.ts';
import { openRecord } from '../../distros/records.ts';
import { codeOf, SlipwayError, usageError } from '../../engine/errors.ts';
import { after, type Step } from '../../engine/step.ts';
import { exists, writeAtomically } from '../../host/files.ts';
import { clusterFolder } from '../../host/paths.ts';
import { missingVolumesStep } from '../../kept-data/missing.ts';
import { serverVolumes } from '../../kept-data/node-volumes.ts';
import { CLUSTER_READY, CLUSTER_UP, Cluster } from '../../kube/cluster.ts';
import { NODES } from '../../kube/resources.ts';
import { parseSetting } from '../../settings/overrides.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import type { Target } from '../../target/target.ts';
import { restoreAgent } from '../daytwo/restore-agent.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { requireRoot } from '../elevate.ts';
import { passChecks } from '../install/gates.ts';
import { installPlan } from '../install/plan.ts';
import { checkTarget } from '../install/preflight.ts';
import { fold, paint } from '../output/streams.ts';
import type { Session } from '../session.ts';
import { openTarget } from '../target/target.ts';

const K3S = { type: 'k3s', name: 'k3s' } as const;

export async function run(session: Session): Promise<void> {
  const verified = await verifyBackup(await readablePath(session), session.signal);
  const { backup } = verified;
  const { k3s } = backup;
  if (!k3s) return restoreAgent(session, backup);
  const { clusterType, context } = session.settings;
  if (context || (clusterType !== 'auto' && clusterType !== 'k3s'))
    throw usageError(
      'bad-setting',
      'This is a backup of k3s, which goes back only onto a host.',
      'Name no other cluster.',
    );

  await requireRoot(session, 'k3s needs root');
  await session.lock();
  await requireFittingHost(verified, session.settings.joinToken);
  const ontoFresh = ontoFreshHost(backup);
  const isFresh = !installedRole() || (await openRecord(K3S)).isUnfinished(ontoFresh);
  await confirm(session, verified, k3s, !isFresh);
  session.overrides = {
    ...settingsToRestore(backup, k3s),
    caFile: await caFileFor(session, verified),
    ...session.overrides,
  };
  session.settings = resolveSettings(session.overrides);
  const found = await openTarget(session, K3S);
  // Nothing that was read from the cluster so far will hold once its datastore is replaced.
  const target = {
    ...found,
    answers: false,
    cluster: new Cluster('k3s', found.cluster.access, found.cluster.capabilities),
  };

  const checked = await checkTarget(session, target, false);
  const fixes = passChecks(session, checked);
  if (isFresh && !session.settings.dryRun) await target.receipt.begin(ontoFresh);
  try {
    await session.run(await restorePlan(target, fixes, verified, k3s), { receipt: target.receipt });
  } finally {
    if (!session.settings.dryRun) await dropStaging(k3s);
  }
  if (session.settings.dryRun) return session.say(`\nThe backup is sound. ${DRY_RUN_OVER}`);
  await summarize(session, target, verified, k3s);
}

async function readablePath(session: Session): Promise<string> {
  const path = parseSetting('output', session.operands[0] ?? '', 'The backup') as string;
  const problem = await access(path, constants.R_OK).then(() => undefined, codeOf);
  if (problem === 'EACCES') await requireRoot(session, `Only root can read ${path}`);
  if (!problem && (await stat(path)).isFile()) return path;
  throw usageError('bad-usage', `There is no file ${path}.`, 'Give the archive that `slipway backup` wrote.');
}

async function confirm(session: Session, { backup }: VerifiedBackup, k3s: K3sBackup, replaces: boolean): Promise<void> {
  const { yes, force, dryRun } = session.settings;
  const lines = [
    `The backup is of ${backup.settings.nodeName}, made at ${backup.createdAt}, with k3s ${k3s.version}.`,
    k3s.volumeFolders?.length
      ? `It brings back the volumes in ${k3s.volumeFolders.join(' and ')}.`
      : 'It holds no volumes.',
    replaces
      ? "This host's pods stop, and every change to the cluster since then is undone."
      : 'The host that it was made on must be off, or two agents will claim one identity.',
    replaces && k3s.datastore === 'etcd' && 'Any other servers must be stopped first, and join again afterwards.',
  ];
  session.note(`${fold('stderr', lines.filter(Boolean).join(' '), 0)}\n`);
  if (yes || force || dryRun) return;
  if (session.interactive) return session.confirm('Restore it?', !replaces);
  if (!replaces) return;
  throw new SlipwayError('not-confirmed', 'There is no terminal to ask on, so nothing was restored.', {
    fix: 'Run the same command with --force.',
  });
}

/** The private CA that the old host had, where this one has none at that path. */
async function caFileFor(
  { overrides, settings }: Session,
  { backup, ca }: VerifiedBackup,
): Promise<string | undefined> {
  const saved = backup.settings.caFile as string | undefined;
  if (overrides.caFile || !saved || (await exists(saved))) return saved;
  if (!ca || settings.dryRun) return undefined;
  const path = join(clusterFolder(K3S.name), 'ca.crt');
  await (await openRecord(K3S)).record({ kind: 'file', id: path, scope: 'cluster' });
  await writeAtomically(path, ca, { mode: 0o644 });
  return path;
}

/** The install plan with the data put in before the start. The agent and the components come with the datastore. */
async function restorePlan(target: Target, fixes: Step[], verified: VerifiedBackup, k3s: K3sBackup): Promise<Step[]> {
  const site = target.local?.site as Site;
  // On a new host the backup's own options say whether k3s's Traefik is disabled, which deletes its CRDs.
  const settings = { ...site.settings, autoInstall: site.settings.autoInstall && !!installedRole() };
  const local = target.local && { ...target.local, site: { ...site, settings } };
  const install = (await installPlan({ ...target, local }, fixes, { plan: [], monitors: false })).filter(
    ({ id }) => !/^(agent\.|data\.(resume|reattach))/.test(id),
  );
  const waits: Record<string, string[]> = { ...WAITS_FOR_DATA, [CLUSTER_READY]: [NODE_BACK] };
  return [
    ...[...install, ...(installedRole() ? replaceK3sSteps(site) : [])].flatMap((step) =>
      after(waits[step.id] ?? [], [step]),
    ),
    ...dataSteps(site, verified, k3s),
    missingVolumesStep(serverVolumes(site.settings), [CLUSTER_UP]),
    ...settleSteps(target.cluster, target.settings, verified.backup),
  ];
}

async function summarize(
  session: Session,
  { cluster, settings }: Target,
  { backup }: VerifiedBackup,
  k3s: K3sBackup,
): Promise<void> {
  const nodes = await (await cluster.kube(session.signal)).list(NODES);
  const others = nodes.map(({ metadata }) => metadata.name).filter((name) => name !== settings.nodeName);
  const registered = session.steps.some(({ id, outcome }) => id === AGENT_BACK && outcome === 'changed');
  const hasMoved = backup.settings.nodeIp !== settings.nodeIp;
  session.result.restored = {
    createdAt: backup.createdAt,
    k3s: k3s.version,
    volumes: k3s.volumeFolders ?? [],
    registered,
  };
  const lines = [
    paint(
      'stdout',
      'bold',
      `Restored: k3s ${k3s.version} runs as the node ${settings.nodeName} at ${settings.nodeIp}.`,
    ),
    registered && `The agent is registered with PipeOps as ${settings.clusterName}.`,
    !k3s.volumeFolders && 'The backup held no volumes, so claims have only what is on this host.',
    others.length > 0 &&
      `These nodes were not checked: ${others.join(', ')}.${hasMoved ? ' They, and any kubeconfig elsewhere, may still name the old address.' : ''}`,
  ];
  session.say(`\n${fold('stdout', lines.filter(Boolean).join('\n'), 0)}`);
}
