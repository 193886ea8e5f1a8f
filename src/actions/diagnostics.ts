import { reportCluster } from '../diagnostics/cluster.ts';
import { Collector } from '../diagnostics/collector.ts';
import { compareAddress, reportHost } from '../diagnostics/host.ts';
import { readStatus } from '../diagnostics/status.ts';
import { type Caller, withoutLocks } from '../engine/caller.ts';
import { codeOf } from '../engine/errors.ts';
import { type Finding, fail, skip } from '../engine/findings.ts';
import { secret } from '../engine/redact.ts';
import { VERSION } from '../engine/version.ts';
import { outputFile, writeArchive } from '../host/archive.ts';
import { gatherFacts } from '../host/facts/gather.ts';
import type { Node } from '../kube/objects.ts';
import { checkHost } from '../preflight/host.ts';
import { toRemember } from '../settings/resolve.ts';
import { keysOf, SETTINGS } from '../settings/table.ts';
import { hasK3s } from '../target/known.ts';
import { findTarget } from '../target/open.ts';
import { k3sSite, type Target } from '../target/target.ts';
import type { Report } from './action.ts';

const PART_WITHIN_MS = 30_000;

export async function run(given: Caller): Promise<Report> {
  const caller = withoutLocks(given);
  const { path, owner } = await outputFile(caller.settings, 'diagnostics');
  await becomeRootIfNeeded(caller, path);
  for (const key of keysOf(SETTINGS))
    for (const name of (SETTINGS[key].secret && SETTINGS[key].variables) || []) secret(process.env[name]?.trim() ?? '');

  const report = new Collector(caller.signal, caller.settings.timeout ?? PART_WITHIN_MS);
  const target = await report.attempt('cluster', () => findTarget(caller));
  const { settings } = target ?? caller;
  const [facts, nodes, ofHost, ofCluster] = await Promise.all([
    report.add('host.json', async () => target?.local?.site.facts ?? gatherFacts(settings)),
    target?.apiReachable
      ? target.cluster.kube(caller.signal).then((kube) => reportCluster(report, kube, settings))
      : undefined,
    report.attempt('host checks', (signal) => hostFindings(target, signal)),
    report.attempt('cluster checks', (signal) => clusterFindings(target, report, signal)),
    reportHost(report, settings.dataDir),
  ]);
  const recorded = target && k3sSite(target) && recordedAddress(target, nodes);
  const compared = recorded && facts ? [compareAddress(recorded, facts)] : [];
  // The host check with the same ID would repeat this finding.
  const others = (ofHost ?? []).filter(({ id, level }) => !(id === 'node.address' && level === 'fail' && compared[0]));
  const findings = [...compared, ...others, ...(ofCluster ?? [])];

  const { missing } = report;
  const about = { slipway: VERSION, takenAt: new Date().toISOString(), clusterType: target?.cluster.type };
  await report.add('summary.json', async () => ({
    ...about,
    settings: toRemember(settings, 'host'),
    findings,
    missing,
  }));
  const members = report.members('slipway-diagnostics');
  await writeArchive(path, members, { signal: caller.signal, owner });
  for (const [name, reason] of Object.entries(missing)) caller.note(`Not included: ${name}. ${reason}`);
  const advice = 'Known secrets are redacted, but names and addresses are not. Review the archive before you share it.';
  return {
    settings,
    warnings: findings,
    json: { diagnostics: { path, files: members.map(({ name }) => name), missing } },
    text: [`\nWrote ${path}. ${advice}`],
  };
}

/** Continues without root if root is not available, because a partial report is better than none. */
async function becomeRootIfNeeded(caller: Caller, output: string): Promise<void> {
  if (!(await hasK3s())) return;
  await caller.requireRoot("k3s's logs need root", { output }).catch((error) => {
    if (codeOf(error) !== 'needs-root') throw error;
  });
}

async function hostFindings(target: Target | undefined, signal: AbortSignal): Promise<Finding[]> {
  if (!target?.local) return [];
  const { distro, site, state } = target.local;
  const role = target.receipt.cluster.role ?? 'server';
  return (await checkHost({ ...site, type: distro.type, present: state !== 'absent', monitoring: false, role }, signal))
    .findings;
}

async function clusterFindings(target: Target | undefined, report: Collector, signal: AbortSignal): Promise<Finding[]> {
  if (!target) return [skip('cluster', `No cluster could be queried. ${report.missing.cluster}`)];
  if (target.apiReachable) return (await readStatus(target.cluster, target.settings, signal)).findings;
  const isRunning = target.local?.state === 'running';
  if (isRunning && target.receipt.cluster.role === 'worker')
    return [skip('cluster', 'A worker cannot read its cluster.')];
  const message = `The ${target.cluster.type} cluster on this host ${isRunning ? 'is unreachable' : 'is not running'}.`;
  report.missing.cluster = message;
  return [
    fail(
      'cluster',
      message,
      'See the findings above and the journal in the archive. To start the cluster, run `slipway start`.',
    ),
  ];
}

/** If k3s chose its own address, that address is recorded only in its Node. */
function recordedAddress({ previous, settings }: Target, nodes: Node[] = []): string | undefined {
  const node = nodes.find(({ metadata }) => metadata.name === settings.nodeName);
  return previous.nodeIp ?? node?.status?.addresses?.find(({ type }) => type === 'InternalIP')?.address;
}
