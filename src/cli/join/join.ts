import type { Site } from '../../distros/distro.ts';
import { isEnrolled, serverVersion } from '../../distros/k3s/join/membership.ts';
import { prepareRollback } from '../../distros/k3s/join/rollback.ts';
import { joinSteps, NODE_JOINED } from '../../distros/k3s/join/steps.ts';
import { installedRole, type Role } from '../../distros/k3s/layout.ts';
import { K3S_DOWNLOADED, VOLUMES_PUT_BACK } from '../../distros/k3s/node-steps.ts';
import { isOurK3s } from '../../distros/k3s/ownership.ts';
import { versionSkew } from '../../distros/k3s/version-skew.ts';
import { openRecord } from '../../distros/records.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { stepsOf } from '../../engine/plan.ts';
import { after, type Step } from '../../engine/step.ts';
import { gatherFacts } from '../../host/facts/gather.ts';
import { commandStep } from '../../host/own-command.ts';
import type { KeptSet } from '../../kept-data/kept-store.ts';
import { missingVolumesStep } from '../../kept-data/missing.ts';
import { serverVolumes, workerVolumes } from '../../kept-data/node-volumes.ts';
import { putBackStep, returnToWorkerStep, setAsideStep } from '../../kept-data/reattach.ts';
import { checkHost } from '../../preflight/host.ts';
import { resolveSettings } from '../../settings/resolve.ts';
import { takeBundle } from '../bundle/take.ts';
import { DRY_RUN_OVER } from '../dry-run.ts';
import { requireRoot } from '../elevate.ts';
import { confirmPlan, passChecks } from '../install/gates.ts';
import type { Session } from '../session.ts';
import { heldByHost } from '../target/held-by-host.ts';
import { requireJoinable, seekAdmission } from './admission.ts';
import { nodeSettings } from './node-settings.ts';

/** Adds this host to a k3s cluster. Returns the site once it has joined, and nothing after a dry run. */
export async function joinCluster(session: Session, role: Role): Promise<Site | undefined> {
  const { signal } = session;
  requireJoinable(session, role);
  const present = !!installedRole();
  if (process.platform === 'linux' && (present || !session.settings.dryRun))
    await requireRoot(session, 'k3s needs root');
  const bundle = await takeBundle(session);
  await session.lock();

  const receipt = await openRecord({ type: 'k3s', name: 'k3s', role });
  const { given, before, kept } = await heldByHost(session, 'k3s', receipt);
  const held = resolveSettings(given, { ...kept?.settings, ...before });
  const [admitted, facts] = await Promise.all([seekAdmission(session, role, held, before), gatherFacts(held)]);
  session.report(admitted.findings);
  const installed = present ? before.kubernetesVersion : undefined;
  const settings = await nodeSettings(session, { role, settings: held, installed, facts, admitted });
  session.settings = settings;
  const site: Site = { name: 'k3s', key: 'k3s', settings, facts, receipt };
  if (present && admitted.admission && !(await isOurK3s(site))) throw notOurs(role);

  const subject = { ...site, settings: { ...settings, agent: false }, type: 'k3s' as const, role, present };
  const checked = await checkHost({ ...subject, monitoring: false }, signal);
  const fixes = passChecks(session, checked);

  const hasJustJoined = !!admitted.admission;
  const volumes = role === 'server' ? serverVolumes(settings) : workerVolumes(settings, { hasJustJoined });
  const steps = [
    ...fixes,
    ...after(['fix.*', 'data.set-aside'], joinSteps(site, role, admitted.admission)),
    ...(kept && !(present && settings.fresh) ? keptDataSteps(kept.set, settings.fresh) : []),
    missingVolumesStep(volumes, [NODE_JOINED, VOLUMES_PUT_BACK]),
    ...after([NODE_JOINED], commandStep(facts.user)),
  ];
  const plan = bundle.into(steps, site);
  const { nodeName, nodeIp, server, kubernetesVersion, dryRun } = settings;
  if (admitted.admission) {
    session.note(`\nJoining ${server} as the ${role} ${nodeName} at ${nodeIp}, with k3s ${kubernetesVersion}.\n`);
  }
  if (!present || fixes.length > 0) await confirmPlan(session, plan, receipt);
  await runOrRollBack(session, site, role, plan);
  if (dryRun) return void session.say(`\n${DRY_RUN_OVER}`);

  const skew = versionSkew(String(kubernetesVersion), (await serverVersion(role, settings, signal)) ?? '');
  if (skew) session.warn(`${skew} Run \`slipway upgrade\` on whichever is older.`);
  session.result.node = { name: nodeName, address: nodeIp, role, server, version: kubernetesVersion };
  session.say(`\n${nodeName} is a Ready ${role} of ${server}.`);
  return site;
}

/** What a first server kept describes a whole cluster, which only an install can bring back. */
function keptDataSteps(kept: KeptSet, fresh: boolean): Step[] {
  const hadJoined = kept.cluster.role === 'worker' || !!kept.settings.server;
  return hadJoined && !fresh ? [putBackStep(kept), returnToWorkerStep(kept)] : [setAsideStep(kept)];
}

/** A host that the cluster has taken in is left as it is, for the same command to continue. */
async function runOrRollBack(session: Session, site: Site, role: Role, plan: Step[]): Promise<void> {
  const { receipt, settings } = site;
  const rollback = settings.dryRun ? undefined : await prepareRollback(site);
  const wasMember = Object.keys(receipt.settings).length > 0;
  const [failure] = (await session.attempt(plan, { receipt })).failures;
  if (!failure) return;
  const { id, error } = failure;
  const continues = wasMember || ['interrupted', 'reboot-needed'].includes(error.code);
  if (continues || !rollback?.isSafe || (await isEnrolled(role, settings))) throw error;

  session.note('The join failed, so what it did is being taken back.');
  const [undoFailure] = (await session.attempt(stepsOf(rollback.steps()), { receipt })).failures;
  if (undoFailure) {
    session.warn(`${undoFailure.error.message} Run \`slipway uninstall --uninstall-k3s\` to remove the rest.`);
    throw error;
  }
  await rollback.finish({ keepDownloads: id === K3S_DOWNLOADED });
  // The log went with the rest, and a session with no steps of its own starts none.
  session.result.steps = session.steps.splice(0);
  throw new SlipwayError(error.code, `${error.message} The join was taken back.`, {
    evidence: error.evidence,
    fix: error.fix.replace('node NAME', `node ${settings.nodeName}`),
    exitCode: error.exitCode,
  });
}

function notOurs(role: Role): SlipwayError {
  return new SlipwayError(
    'join-role-taken',
    `This host has a k3s ${role} that Slipway did not set up, and it has not joined.`,
    {
      fix: 'Remove it with `slipway uninstall --uninstall-k3s`, then run the same command.',
    },
  );
}
