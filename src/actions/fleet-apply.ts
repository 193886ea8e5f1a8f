import { type Bundle, programIn, requireArch, verifyBundle, versionOf } from '../bundle/open.ts';
import { resolveK3sVersion } from '../download/k3s.ts';
import { isVersionOf } from '../download/versions.ts';
import { type Caller, withOverrides } from '../engine/caller.ts';
import { usageError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import type { Step } from '../engine/plan.ts';
import { applyFleet } from '../fleet/apply.ts';
import { type FleetBackup, readFleetBackup, requireBackupPassword, scheduleBackups } from '../fleet/backups.ts';
import { Control, type FleetRecord } from '../fleet/control.ts';
import { readFleet } from '../fleet/file.ts';
import { type FleetApplyContext, saveKubeconfigStep } from '../fleet/host-steps.ts';
import { checkTaints, checkVolumes } from '../fleet/placement.ts';
import {
  checkFleet,
  clusterOverrides,
  type FleetPlan,
  missedFindings,
  nodeOverrides,
  planFleet,
  primaryOf,
} from '../fleet/plan.ts';
import { describePruning } from '../fleet/prune.ts';
import { FleetRun, type InspectedHost } from '../fleet/run.ts';
import type { Node } from '../kube/objects.ts';
import { count, waive } from '../preflight/check.ts';
import { parseSetting } from '../settings/resolve.ts';
import { type Action, mayFixHost, preflightError, type Text } from './action.ts';
import { type FleetWork, fleetAction } from './fleet-action.ts';

export async function run(caller: Caller): Promise<Action> {
  const fleet = readFleet(caller.settings.fleetFile);
  const overrides = { ...fleet.given, ...caller.overrides };
  const backup = fleet.backup && (await readFleetBackup(caller, fleet.backup));
  const path = overrides.bundle;
  if (!path) return fleetAction(new FleetRun(caller, 'fleet apply', fleet), (each) => planApply(each, backup));

  // The bundle is verified before it is sent to any host.
  caller.note(`Verifying ${path}`);
  const bundle = await verifyBundle(path, caller.signal);
  const withVersion = withOverrides(caller, { ...caller.overrides, ...versionOf(bundle, overrides) });
  const program = { platform: bundle.platform, unpack: () => programIn(path, bundle, caller.signal) };
  return fleetAction(new FleetRun(withVersion, 'fleet apply', fleet, program), (each) =>
    planApply(each, backup, bundle),
  );
}

/** Inspects every host and plans the whole fleet, without changing any host. */
async function planApply(fleetRun: FleetRun, backup?: FleetBackup, bundle?: Bundle): Promise<FleetWork> {
  const { fleet, caller, settings } = fleetRun;
  // The primary server, which stores the cluster's settings, is not known yet. So every server gets the files that
  // those settings refer to.
  const { reached, missed } = await fleetRun.inspect((host) => ({
    ...(host.role === 'server' ? clusterOverrides : nodeOverrides)(host, caller.overrides),
    schedule: backup?.given.schedule,
  }));
  if (bundle) for (const { host, report } of reached) requireArch(bundle, report.facts.arch, host.id);
  const first = primaryOf(reached);
  const unreached = missedFindings(missed, !!first?.report.cluster);
  if (!first) return { findings: unreached, plan: undefined };

  const plan = planFleet(reached, first, caller.overrides, await askedVersion(caller, first));
  const { podCidr, serviceCidr } = plan.primary.settings;
  const { findings, fixable, fixes } = checkFleet(fleet, plan, settings);
  const control = new Control(first.remote.ssh);
  const placement = await checkPlacement(fleetRun, plan, control, await fleetRun.lockCluster(first, reached));
  const checks = {
    findings: [...unreached, ...findings, ...waive(placement, settings)],
    fixes: fixesLeftToHosts(findings, fixable),
  };
  const mayFix = mayFixHost(caller);
  if (preflightError(checks, mayFix ? checks.fixes : [])) return { ...checks, plan: undefined };

  if (backup && !settings.dryRun) requireBackupPassword(backup, plan);

  // An earlier run may have created the cluster and stopped before it deployed the agent.
  const { held } = first.report;
  const lacksAgent = !plan.primary.isMember || (!!caller.prompts && held.agent === undefined && !held.server);
  const needsToken = settings.agent && !settings.token && lacksAgent && !settings.dryRun;
  const token = needsToken ? await askForToken(caller) : undefined;
  const shared: FleetApplyContext = { run: fleetRun, plan, missed, control, nodes: new Map(), mayFix, fixes, token };
  const work = [...describeWork(shared), ...(await describePruning(shared))];
  return {
    ...checks,
    settings: { ...settings, podCidr, serviceCidr, kubernetesVersion: plan.version },
    ...(work.length > 0 && !settings.dryRun && { overview: [{ title: 'Plan', table: work }], consent: {} }),
    nextCommands: [[fleetRun.commandLine('apply', '--dry-run'), 'Compare the hosts with the file']],
    async plan(runPlan) {
      fleetRun.begin(runPlan, missed);
      await applyFleet(shared);
      if (backup) await scheduleBackups(shared, backup);
      if (!settings.saveKubeconfig || settings.dryRun || fleetRun.failures.has(first.host.id)) return;
      const [failure] = (await runPlan(saveKubeconfigStep(shared, settings.saveKubeconfig))).failures;
      if (failure) throw failure.error;
    },
    async next() {
      const error = fleetRun.failure();
      const text = settings.dryRun ? describePlans(fleetRun) : error ? [] : summarize(shared);
      return { text, json: { agent: shared.agent }, error };
    },
  };
}

async function checkPlacement(
  { caller: { signal }, settings }: FleetRun,
  plan: FleetPlan,
  control: Control,
  nodes: Map<string, Node>,
): Promise<Finding[]> {
  const record: FleetRecord = nodes.size > 0 ? await control.readRecord(signal) : new Map();
  const listed = new Set(plan.hosts.map(({ name }) => name));
  const staying = [...nodes].filter(([name]) => !settings.prune || listed.has(name) || !record.has(name));
  const volumes = await Promise.all(
    plan.hosts.map((each) => checkVolumes(control, each, nodes.get(each.name), signal)),
  );
  return [...checkTaints(plan, { nodes: new Map(staying), record }), ...volumes.flat()];
}

/**
 * Returns empty steps that tell the preflight which failures will be fixed. Slipway on each host applies the real
 * fixes.
 */
function fixesLeftToHosts(findings: Finding[], fixable: Set<Finding>): Step[] {
  const failures = findings.filter(({ level }) => level === 'fail');
  return [...Map.groupBy(failures, ({ id }) => id)]
    .filter(([, onHosts]) => onHosts.every((finding) => fixable.has(finding)))
    .map(([id]) => ({ id: `fix.${id}`, title: id, inspect: async () => 'done', apply: async () => {} }));
}

/**
 * K3S_VERSION sets the version of a new cluster only. To upgrade an existing cluster, the fleet file or the flag must
 * set it.
 */
async function askedVersion(
  { overrides, settings, signal }: Caller,
  { report }: InspectedHost,
): Promise<string | undefined> {
  const installed = report.facts.k3sRole && report.held.kubernetesVersion;
  const asked = overrides.kubernetesVersion ?? (installed ? undefined : overrides.k3sVersion);
  if (!asked) return undefined;
  if (installed && isVersionOf(installed, asked)) return installed;
  return resolveK3sVersion(asked, settings, signal);
}

async function askForToken({ prompts }: Caller): Promise<string | undefined> {
  if (prompts) return parseSetting('token', await prompts.secret('PipeOps token'), 'The token');
  throw usageError(
    'token-missing',
    'There is no PipeOps token, and no terminal to prompt for one. No host was changed.',
    'Export PIPEOPS_TOKEN, or pass --token-file. For a cluster without the agent, pass --no-agent.',
  );
}

function describeWork({ plan, fixes }: FleetApplyContext): string[][] {
  return plan.hosts.flatMap((planned) => {
    const { host, name, isMember, upgradeFrom } = planned;
    const work = [...(fixes.get(host.id) ?? [])];
    const verb = planned === plan.primary ? 'Create the cluster' : 'Join';
    if (!isMember) work.push(`${verb} as the ${host.role} ${name}, with k3s ${plan.version}`);
    if (upgradeFrom) work.push(`Drain, and upgrade from ${upgradeFrom} to ${plan.version}`);
    return work.map((what) => [host.id, what]);
  });
}

function describePlans({ plans }: FleetRun): Text[] {
  return [...plans].flatMap(([id, titles]) => ['', id, ...titles.map((title) => `  - ${title}`)]);
}

function summarize({ run: { settings, fleet }, plan, agent }: FleetApplyContext): Text[] {
  const [servers, workers] = (['server', 'worker'] as const).map((role) =>
    count(plan.hosts.filter(({ host }) => host.role === role).length, role),
  );
  return [
    `\nThe cluster has ${servers} and ${workers} from this file, on k3s ${plan.version}.`,
    agent && `The agent is ${agent.registered ? 'registered with PipeOps' : 'deployed, not registered'}.`,
    !!fleet.backup?.repository &&
      fleet.backup.schedule !== 'off' &&
      `Backups of every host are scheduled: ${fleet.backup.schedule}.`,
    settings.saveKubeconfig
      ? `Use it with KUBECONFIG=${settings.saveKubeconfig}\nIts certificate is valid for up to a year. Run this command again before it expires. \`slipway status\` warns you in advance.`
      : `Use kubectl on ${plan.primary.host.id}, or add --save-kubeconfig FILE to use it from here.`,
  ];
}
