import { knownK3sVersion, resolveK3sVersion } from '../../download/k3s.ts';
import { isVersionOf } from '../../download/versions.ts';
import { usageError } from '../../engine/errors.ts';
import { applyFleet } from '../../fleet/apply.ts';
import { checkFleet, missedFindings } from '../../fleet/checks.ts';
import { Control } from '../../fleet/control.ts';
import { hostId } from '../../fleet/file.ts';
import { type FleetApplyContext, saveKubeconfigStep } from '../../fleet/host-steps.ts';
import { clusterGiven, nodeGiven, type PlannedHost, planFleet, primaryOf } from '../../fleet/plan.ts';
import { droppedHosts, unknownMissed } from '../../fleet/prune.ts';
import { type FleetRun, type InspectedHost, survey as surveyFleet } from '../../fleet/run.ts';
import { count } from '../../preflight/check.ts';
import { parseSetting } from '../../settings/overrides.ts';
import { takeFleetBundle } from '../bundle/fleet.ts';
import { requireFleetPassed, withFleet } from '../fleet/with-fleet.ts';
import { askUnseen, DRY_RUN_OVER } from '../legacy.ts';
import { table } from '../output/text.ts';
import type { Session } from '../session.ts';

export function run(session: Session): Promise<void> {
  return withFleet(session, async (fleetRun) => {
    const { dryRun, yes, saveKubeconfig } = fleetRun.settings;
    const shared = await prepare(session, fleetRun);
    const work = describeWork(shared, await pruneRows(shared));
    if (work && !dryRun) {
      session.note(`\nPlan\n${work}\n`);
      if (session.interactive && !yes) await session.confirm('Go ahead?');
    }
    const installed = await applyFleet(shared);
    if (dryRun) return showPlans(session, fleetRun);
    if (saveKubeconfig && !fleetRun.failures.has(shared.plan.primary.host.id)) {
      await session.run([saveKubeconfigStep(shared, saveKubeconfig)]);
    }
    session.result.agent = installed?.agent;
    if (fleetRun.failures.size === 0) summarize(session, shared);
  });
}

/** Looks at every host and plans the whole, changing none. */
async function prepare(session: Session, fleetRun: FleetRun): Promise<FleetApplyContext> {
  const { fleet, given, settings } = fleetRun;
  const requireFit = await takeFleetBundle(fleetRun);
  // Any server may turn out to be the one that keeps the cluster's settings, so each gets the files that those name.
  const survey = await surveyFleet(fleetRun, (host) =>
    (host.role === 'server' ? clusterGiven : nodeGiven)(host, given),
  );
  requireFit(survey);
  const first = primaryOf(survey.reached);
  const missed = missedFindings(survey, !!first?.report.cluster);
  if (!first) return requireFleetPassed(session, missed) as never;

  const plan = planFleet(survey.reached, first, given, await askedVersion(fleetRun, first));
  const { podCidr, serviceCidr } = plan.primary.settings;
  session.settings = { ...settings, podCidr, serviceCidr, kubernetesVersion: plan.version };
  const { findings, mendable, fixes } = checkFleet(fleet, plan, settings);
  const mayFix = settings.yes || settings.dryRun || session.interactive;
  const all = [...missed, ...findings];
  const needsOnlyYes = all.every((finding) => finding.level !== 'fail' || mendable.has(finding));
  requireFleetPassed(
    session,
    all,
    mayFix ? mendable : undefined,
    needsOnlyYes ? 'Slipway can mend this itself: give --yes.' : undefined,
  );
  for (const { host, error } of survey.missed) fleetRun.failures.set(host.id, error);
  if (settings.agent && !plan.primary.isMember && !settings.dryRun) given.token ??= await askForToken(session);

  const control = new Control(survey.remoteOf(first.host).ssh);
  return { run: fleetRun, plan, survey, control, nodes: new Map(), mayFix, fixes };
}

/** K3S_VERSION chooses a new cluster's version. Only the file or the flag changes that of one which runs. */
async function askedVersion(
  { given, settings, driver }: FleetRun,
  { report }: InspectedHost,
): Promise<string | undefined> {
  const installed = report.facts.k3sRole && report.held.kubernetesVersion;
  const asked = given.kubernetesVersion ?? (installed ? undefined : given.k3sVersion);
  if (!asked) return undefined;
  if (installed && isVersionOf(installed, asked)) return installed;
  return knownK3sVersion(asked) ?? resolveK3sVersion(asked, settings, driver.activity.signal);
}

async function askForToken(session: Session): Promise<string | undefined> {
  if (session.interactive) return parseSetting('token', await askUnseen('PipeOps token', session.signal), 'The token');
  throw usageError(
    'token-missing',
    'There is no PipeOps token, and no terminal to ask on. No host was changed.',
    'Export PIPEOPS_TOKEN, or give --token-file. For a cluster without the agent, give --no-agent.',
  );
}

async function pruneRows({ run, plan, survey, control, nodes }: FleetApplyContext): Promise<string[][]> {
  if (!run.settings.prune || !plan.primary.isMember) return [];
  const record = await control.readRecord(run.driver.activity.signal).catch(() => undefined);
  if (!record) return [['others', 'Drain and remove any host dropped from the file; the cluster cannot name them yet']];
  if (unknownMissed(survey, record).length > 0) return [];
  const dropped = droppedHosts(run.fleet, plan, record, nodes);
  return dropped.map(([name, { role, ssh }]) => [hostId(ssh), `Drain and remove the ${role} ${name}`]);
}

function describeWork({ plan, fixes }: FleetApplyContext, pruning: string[][]): string {
  const workOf = (planned: PlannedHost): string[] => [
    ...(fixes.get(planned.host.id) ?? []),
    ...(planned.isMember
      ? []
      : [
          `${planned === plan.primary ? 'Make the cluster' : 'Join'} as the ${planned.host.role} ${planned.name}, with k3s ${plan.version}`,
        ]),
    ...(planned.upgradeFrom ? [`Drain, and upgrade from ${planned.upgradeFrom} to ${plan.version}`] : []),
  ];
  const rows = plan.hosts.flatMap((planned) => workOf(planned).map((what) => [planned.host.id, what]));
  return table([...rows, ...pruning]);
}

function showPlans(session: Session, { plans }: FleetRun): void {
  for (const [id, titles] of plans) session.say(`\n${id}\n${titles.map((title) => `  + ${title}`).join('\n')}`);
  session.say(`\n${DRY_RUN_OVER}`);
}

function summarize(session: Session, { run: { settings }, plan }: FleetApplyContext): void {
  const [servers, workers] = (['server', 'worker'] as const).map((role) =>
    count(plan.hosts.filter(({ host }) => host.role === role).length, role),
  );
  session.say(`\nThe cluster has ${servers} and ${workers} from this file, on k3s ${plan.version}.`);
  const agent = session.result.agent as { registered: boolean } | undefined;
  if (agent) session.say(`The agent is ${agent.registered ? 'registered with PipeOps' : 'deployed, not registered'}.`);
  session.say(
    settings.saveKubeconfig
      ? `Use it with KUBECONFIG=${settings.saveKubeconfig}`
      : `Use kubectl on ${plan.primary.host.id}, or add --save-kubeconfig FILE to use it from here.`,
  );
}
