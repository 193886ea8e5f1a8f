import { type Bundle, programIn, requireArch, verifyBundle, versionOf } from '../bundle/open.ts';
import { knownK3sVersion, resolveK3sVersion } from '../download/k3s.ts';
import { isVersionOf } from '../download/versions.ts';
import { type Caller, withOverrides } from '../engine/caller.ts';
import { messageOf, usageError } from '../engine/errors.ts';
import type { Finding } from '../engine/findings.ts';
import { doneIf, type Step } from '../engine/plan.ts';
import { checkFleet, missedFindings } from '../fleet/checks.ts';
import { Control } from '../fleet/control.ts';
import { readFleet } from '../fleet/file.ts';
import {
  type FleetApplyContext,
  joinStep,
  labelsAndTaintsStep,
  primaryStep,
  revokeTokens,
  saveKubeconfigStep,
  toRecordedHost,
} from '../fleet/host-steps.ts';
import { clusterGiven, nodeGiven, type PlannedHost, planFleet, primaryOf } from '../fleet/plan.ts';
import { describePruning, prune } from '../fleet/prune.ts';
import { type FleetRecord, recordText } from '../fleet/record.ts';
import { FleetRun, type InspectedHost } from '../fleet/run.ts';
import { upgradeFleet } from '../fleet/upgrade.ts';
import { count } from '../preflight/check.ts';
import { parseSetting } from '../settings/resolve.ts';
import { type Action, mayFixHost, preflightError, type Text } from './action.ts';
import { type FleetWork, fleetAction } from './fleet-action.ts';

export async function run(caller: Caller): Promise<Action> {
  const fleet = readFleet(caller.settings.fleetFile);
  const overrides = { ...fleet.given, ...caller.overrides };
  const path = overrides.bundle;
  if (!path) return fleetAction(new FleetRun(caller, 'fleet apply', fleet), planApply);

  // Before it is sent anywhere.
  caller.note(`Verifying ${path}`);
  const bundle = await verifyBundle(path, caller.signal);
  const withVersion = withOverrides(caller, { ...caller.overrides, ...versionOf(bundle, overrides) });
  const program = { platform: bundle.platform, unpack: () => programIn(path, bundle, caller.signal) };
  return fleetAction(new FleetRun(withVersion, 'fleet apply', fleet, program), (each) => planApply(each, bundle));
}

/** Looks at every host and plans the whole, changing none. */
async function planApply(fleetRun: FleetRun, bundle?: Bundle): Promise<FleetWork> {
  const { fleet, caller, settings } = fleetRun;
  // Any server may turn out to be the one that keeps the cluster's settings, so each gets the files that those name.
  const { reached, missed } = await fleetRun.inspect((host) =>
    (host.role === 'server' ? clusterGiven : nodeGiven)(host, caller.overrides),
  );
  if (bundle) for (const { host, report } of reached) requireArch(bundle, report.facts.arch, host.id);
  const first = primaryOf(reached);
  const unreached = missedFindings(missed, !!first?.report.cluster);
  if (!first) return { findings: unreached, plan: undefined };

  const plan = planFleet(reached, first, caller.overrides, await askedVersion(caller, first));
  const { podCidr, serviceCidr } = plan.primary.settings;
  const { findings, fixable, fixes } = checkFleet(fleet, plan, settings);
  const checks = { findings: [...unreached, ...findings], fixes: fixesLeftToHosts(findings, fixable) };
  const mayFix = mayFixHost(caller);
  if (preflightError(checks, mayFix ? checks.fixes : [])) return { ...checks, plan: undefined };

  const needsToken = settings.agent && !settings.token && !plan.primary.isMember && !settings.dryRun;
  const token = needsToken ? await askForToken(caller) : undefined;
  const control = new Control(first.remote.ssh);
  const shared: FleetApplyContext = { run: fleetRun, plan, missed, control, nodes: new Map(), mayFix, fixes, token };
  const work = [...describeWork(shared), ...(await describePruning(shared))];
  return {
    ...checks,
    settings: { ...settings, podCidr, serviceCidr, kubernetesVersion: plan.version },
    ...(work.length > 0 && !settings.dryRun && { overview: [{ title: 'Plan', table: work }], consent: {} }),
    async plan(runPlan) {
      fleetRun.begin(runPlan, missed);
      await applyFleet(shared);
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

/** They tell the checks which failures will be fixed. Each host's own Slipway does the fixing. */
function fixesLeftToHosts(findings: Finding[], fixable: Set<Finding>): Step[] {
  const failures = findings.filter(({ level }) => level === 'fail');
  return [...Map.groupBy(failures, ({ id }) => id)]
    .filter(([, onHosts]) => onHosts.every((finding) => fixable.has(finding)))
    .map(([id]) => ({ id: `fix.${id}`, title: id, inspect: async () => 'done', apply: async () => {} }));
}

/** K3S_VERSION chooses a new cluster's version. Only the file or the flag changes that of one which runs. */
async function askedVersion(
  { overrides, settings, signal }: Caller,
  { report }: InspectedHost,
): Promise<string | undefined> {
  const installed = report.facts.k3sRole && report.held.kubernetesVersion;
  const asked = overrides.kubernetesVersion ?? (installed ? undefined : overrides.k3sVersion);
  if (!asked) return undefined;
  if (installed && isVersionOf(installed, asked)) return installed;
  return knownK3sVersion(asked) ?? resolveK3sVersion(asked, settings, signal);
}

async function askForToken({ prompts }: Caller): Promise<string | undefined> {
  if (prompts) return parseSetting('token', await prompts.secret('PipeOps token'), 'The token');
  throw usageError(
    'token-missing',
    'There is no PipeOps token, and no terminal to ask on. No host was changed.',
    'Export PIPEOPS_TOKEN, or give --token-file. For a cluster without the agent, give --no-agent.',
  );
}

function describeWork({ plan, fixes }: FleetApplyContext): string[][] {
  const workOf = (planned: PlannedHost): string[] => [
    ...(fixes.get(planned.host.id) ?? []),
    ...(planned.isMember
      ? []
      : [
          `${planned === plan.primary ? 'Make the cluster' : 'Join'} as the ${planned.host.role} ${planned.name}, with k3s ${plan.version}`,
        ]),
    ...(planned.upgradeFrom ? [`Drain, and upgrade from ${planned.upgradeFrom} to ${plan.version}`] : []),
  ];
  return plan.hosts.flatMap((planned) => workOf(planned).map((what) => [planned.host.id, what]));
}

function describePlans({ plans }: FleetRun): Text[] {
  return [...plans].flatMap(([id, titles]) => ['', id, ...titles.map((title) => `  + ${title}`)]);
}

function summarize({ run: { settings }, plan, agent }: FleetApplyContext): Text[] {
  const [servers, workers] = (['server', 'worker'] as const).map((role) =>
    count(plan.hosts.filter(({ host }) => host.role === role).length, role),
  );
  return [
    `\nThe cluster has ${servers} and ${workers} from this file, on k3s ${plan.version}.`,
    agent && `The agent is ${agent.registered ? 'registered with PipeOps' : 'deployed, not registered'}.`,
    settings.saveKubeconfig
      ? `Use it with KUBECONFIG=${settings.saveKubeconfig}`
      : `Use kubectl on ${plan.primary.host.id}, or add --save-kubeconfig FILE to use it from here.`,
  ];
}

/** Makes the hosts what the plan says. What fails is noted in the run. */
async function applyFleet(shared: FleetApplyContext): Promise<void> {
  const { run, plan, control } = shared;
  const { signal, warn } = run.caller;
  const install = (): Promise<boolean> => run.attempt(plan.primary.host.id, primaryStep(shared));
  const installsFirst = othersWaitForInstall(shared);
  const missed = shared.missed.find(({ host }) => host.role === 'server')?.host.id;
  const others = plan.hosts.filter((planned) => planned !== plan.primary);
  const servers = others.filter(({ host }) => host.role === 'server');
  const join = (planned: PlannedHost): Promise<boolean> => run.attempt(planned.host.id, joinStep(shared, planned));
  const { isMember, report } = plan.primary;
  if (installsFirst && isMember && report.running && (report.held.server || report.held.clusterInit)) {
    const away = missed ?? (await applyServers(servers.filter(isStopped), false, join));
    if (away)
      return warn(`Nothing more is changed until ${away} is back, since a new address restarts the other servers.`);
  }
  if (installsFirst && !(await install())) return;
  const hasApi = !run.settings.dryRun || plan.primary.report.running;
  try {
    if (hasApi) shared.nodes = await control.nodes(signal);
    if (!(await upgradeFleet(shared))) return;

    const failed = await applyServers(servers, !!missed, join);
    const workers = others.filter(({ host }) => host.role === 'worker');
    await Promise.all(workers.map(join));
    if (hasApi) await prune(shared, await labelAndRecord(shared));
    const away = failed ?? missed;
    if (away) warn(`The running servers, the agent and monitoring get no further change until ${away} is back.`);
    else if (!installsFirst) await install();
  } finally {
    if (!run.settings.dryRun) {
      await revokeTokens(shared).catch((error) =>
        warn(`The join token was not revoked, and will expire: ${messageOf(error)}`),
      );
    }
  }
}

const isStopped = ({ isMember, report }: PlannedHost): boolean => isMember && !report.running;

/**
 * One at a time, as etcd takes new members. A changed setting restarts a server, so no running member is touched
 * while another is away, and the stopped ones go first. Returns the member at which it stopped, if one failed.
 */
export async function applyServers(
  servers: PlannedHost[],
  oneIsMissed: boolean,
  attempt: (server: PlannedHost) => Promise<boolean>,
): Promise<string | undefined> {
  const rest = servers.filter((server) => !isStopped(server) && !(server.isMember && oneIsMissed));
  for (const server of [...servers.filter(isStopped), ...rest]) {
    if (!(await attempt(server)) && server.isMember) return server.host.id;
  }
  return undefined;
}

/** Otherwise it goes last: an agent that is stuck on a dead node must not keep that node from being replaced. */
function othersWaitForInstall({ run: { fleet, caller }, plan }: FleetApplyContext): boolean {
  const { isMember, report } = plan.primary;
  const { server, clusterInit, publicAddress } = report.held;
  const needsEtcd = fleet.hosts[1]?.role === 'server' && !server && !clusterInit;
  return (
    !isMember || !report.running || needsEtcd || (caller.overrides.publicAddress ?? publicAddress) !== publicAddress
  );
}

async function labelAndRecord(shared: FleetApplyContext): Promise<FleetRecord> {
  const { run, plan, control } = shared;
  const { signal, warn } = run.caller;
  const [nodes, earlier] = await Promise.all([control.nodes(signal), control.readRecord(signal, warn)]);
  shared.nodes = nodes;
  const record = new Map(earlier);
  await Promise.all(
    plan.hosts.map(async ({ host, name, isMember }) => {
      const node = nodes.get(name);
      // A host that failed to join may have failed because another machine has its name.
      if (!node || (!isMember && run.failures.has(host.id))) return;
      const step = labelsAndTaintsStep(control, host, node, earlier.get(name));
      if (!step || (await run.attempt(host.id, step))) record.set(name, toRecordedHost(host));
    }),
  );
  await run.attempt(plan.primary.host.id, {
    id: 'fleet.record',
    title: "Record the fleet's hosts in the cluster",
    inspect: async () => doneIf(recordText(record) === recordText(earlier)),
    apply: (context) => control.writeRecord(record, context.signal),
  });
  return record;
}
