import { reportCluster } from '../../diagnostics/cluster.ts';
import { Collector } from '../../diagnostics/collector.ts';
import { compareAddress, reportHost } from '../../diagnostics/host.ts';
import { readStatus } from '../../diagnostics/status.ts';
import { codeOf } from '../../engine/errors.ts';
import { type Finding, fail, skip } from '../../engine/findings.ts';
import { secret } from '../../engine/redact.ts';
import { VERSION } from '../../engine/version.ts';
import { writeArchive } from '../../host/archive.ts';
import { gatherFacts } from '../../host/facts/gather.ts';
import { outputFile } from '../../host/output-file.ts';
import type { Node } from '../../kube/resources.ts';
import { checkHost } from '../../preflight/host.ts';
import { toRemember } from '../../settings/resolve.ts';
import { keysOf, SETTINGS } from '../../settings/table.ts';
import { k3sSite, type Target } from '../../target/target.ts';
import { requireRoot } from '../elevate.ts';
import { fold } from '../output/streams.ts';
import type { Session } from '../session.ts';
import { hasK3s } from '../target/locate.ts';
import { findTarget } from '../target/target.ts';

const PART_WITHIN_MS = 30_000;

export async function run(session: Session): Promise<void> {
  session.readOnly();
  const { path, owner } = await outputFile(session.settings, 'diagnostics');
  await becomeRootIfOfUse(session, path);
  for (const key of keysOf(SETTINGS))
    for (const name of (SETTINGS[key].secret && SETTINGS[key].variables) || []) secret(process.env[name]?.trim() ?? '');

  const report = new Collector(session.signal, session.settings.timeout ?? PART_WITHIN_MS);
  const target = await report.attempt('cluster', () => findTarget(session));
  const { settings } = session;
  const [facts, nodes, ofHost, ofCluster] = await Promise.all([
    report.add('host.json', async () => target?.local?.site.facts ?? gatherFacts(settings)),
    target?.apiReachable
      ? target.cluster.kube(session.signal).then((kube) => reportCluster(report, kube, settings))
      : undefined,
    report.attempt('host checks', (signal) => hostFindings(target, signal)),
    report.attempt('cluster checks', (signal) => clusterFindings(target, report, signal)),
    reportHost(report, settings.dataDir),
  ]);
  const recorded = target && k3sSite(target) && recordedAddress(target, nodes);
  const compared = recorded && facts ? [compareAddress(recorded, facts)] : [];
  // The host check of that name would say the same again.
  const others = (ofHost ?? []).filter(({ id, level }) => !(id === 'node.address' && level === 'fail' && compared[0]));
  const findings = [...compared, ...others, ...(ofCluster ?? [])];
  session.report(findings);

  const { missing } = report;
  const about = { slipway: VERSION, takenAt: new Date().toISOString(), clusterType: target?.cluster.type };
  await report.add('summary.json', async () => ({
    ...about,
    settings: toRemember(settings, 'host'),
    findings,
    missing,
  }));
  const members = report.members('slipway-diagnostics');
  await writeArchive(path, members, { signal: session.signal, owner });
  session.result.diagnostics = { path, files: members.map(({ name }) => name), missing };
  for (const [name, reason] of Object.entries(missing)) session.note(fold('stderr', `Left out: ${name}. ${reason}`, 2));
  const advice = 'Known secrets are redacted; names and addresses are not. Look it over before you share it.';
  session.say(`\n${fold('stdout', `Wrote ${path}. ${advice}`, 0)}`);
}

/** Half a report is better than none, so a refusal is no failure. */
async function becomeRootIfOfUse(session: Session, output: string): Promise<void> {
  if (!(await hasK3s())) return;
  await requireRoot(session, "k3s's logs need root", { output }).catch((error) => {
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
  if (!target) return [skip('cluster', `No cluster could be asked. ${report.missing.cluster}`)];
  if (target.apiReachable) return (await readStatus(target.cluster, target.settings, signal)).findings;
  const isRunning = target.local?.state === 'running';
  if (isRunning && target.receipt.cluster.role === 'worker')
    return [skip('cluster', 'A worker cannot read its cluster.')];
  const message = `The ${target.cluster.type} cluster on this host ${isRunning ? 'does not answer' : 'is not running'}.`;
  report.missing.cluster = message;
  return [
    fail('cluster', message, 'See the findings above and its journal in the archive; `slipway install` starts it.'),
  ];
}

/** For a k3s that chose its own address, only its Node records it. */
function recordedAddress({ previous, settings }: Target, nodes: Node[] = []): string | undefined {
  const node = nodes.find(({ metadata }) => metadata.name === settings.nodeName);
  return previous.nodeIp ?? node?.status?.addresses?.find(({ type }) => type === 'InternalIP')?.address;
}
