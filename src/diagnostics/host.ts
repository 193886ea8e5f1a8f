import { basename, join } from 'node:path';
import { NODE_PASSWORD } from '../backup/create.ts';
import { passwordOf } from '../backup/format.ts';
import { BACKUP_TIMER, readSchedule } from '../backup/schedule/saved.ts';
import { RENEWAL_TIMER } from '../distros/k3s/certificates/upkeep.ts';
import { configuredTokens, type K3sOptions, optionsInForce, secretIn } from '../distros/k3s/in-force.ts';
import { installedRole, JOIN_TOKEN_FILE, serviceName, usesOpenRc } from '../distros/k3s/layout.ts';
import { listRecords } from '../distros/records.ts';
import { type Finding, fail, pass } from '../engine/findings.ts';
import { secret } from '../engine/redact.ts';
import { run } from '../host/exec.ts';
import { addressEntry, nodeAddresses } from '../host/facts/addresses.ts';
import { listOf } from '../host/facts/families.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { namesIn, readText } from '../host/files.ts';
import { logDirectory } from '../host/paths.ts';
import { hasTimer } from '../host/timer.ts';
import type { Collector } from './collector.ts';

const LOG_LINES = '3000';
const OWN_LOGS = 5;

/** Collects what can be read from the host itself, with or without a cluster. */
export async function reportHost(report: Collector, dataDir: string): Promise<void> {
  const role = installedRole();
  const tail = (file: string) => (signal: AbortSignal) => run(['tail', '-n', LOG_LINES, file], { signal });
  const journal = (service: string) => (signal: AbortSignal) =>
    run(['journalctl', '--unit', service, '--lines', LOG_LINES, '--no-pager', '--output=short-iso'], { signal });
  const ownLogs = (await report.attempt('slipway', () => namesIn(logDirectory()))) ?? [];
  await Promise.all([
    report.add('slipway/receipts.json', async () =>
      (await listRecords()).map((receipt) => ({
        state: receipt.state,
        cluster: receipt.cluster,
        settings: receipt.settings,
        made: receipt.made(),
      })),
    ),
    ...ownLogs
      .sort()
      .slice(-OWN_LOGS)
      .map((name) => report.add(`slipway/${basename(name)}`, tail(join(logDirectory(), name)))),
    // Reading the schedule marks its secrets for the redactor.
    (await report.attempt('backup schedule', readSchedule)) &&
      report.add(`slipway/${BACKUP_TIMER}.log`, journal(BACKUP_TIMER)),
    (await hasTimer(RENEWAL_TIMER).catch(() => false)) &&
      report.add(`slipway/${RENEWAL_TIMER}.log`, journal(RENEWAL_TIMER)),
    ...(role
      ? [
          report.add('k3s/options.json', async () => markedOptions(await optionsInForce(), dataDir)),
          report.add(
            'k3s/journal.log',
            usesOpenRc() ? tail(`/var/log/${serviceName(role)}.log`) : journal(serviceName(role)),
          ),
          report.add('k3s/containerd.log', tail(join(dataDir, 'agent/containerd/containerd.log'))),
        ]
      : []),
  ]);
}

/**
 * Marks all k3s secrets for the redactor. They are also hidden here, because the redactor ignores very short values.
 */
async function markedOptions(options: K3sOptions, dataDir: string): Promise<object> {
  const files = [
    ...['server/token', 'server/agent-token'].map((name) => join(dataDir, name)),
    ...(options.get('agent-token-file') ?? []),
    JOIN_TOKEN_FILE,
    NODE_PASSWORD,
  ];
  const tokens = [...(await Promise.all(files.map(readText))), ...(await configuredTokens(options))];
  for (const token of tokens) if (token) passwordOf(token.replace(/^K10\w*::(?=[^:]*$)/, ''));
  const shown = (name: string, value: string): string => {
    const hidden = secretIn(name, value);
    return hidden ? value.replace(secret(hidden), '[redacted]') : value;
  };
  return Object.fromEntries([...options].map(([name, values]) => [name, values.map((value) => shown(name, value))]));
}

const ID = 'node.recorded-address';

/**
 * If DHCP changes a server's address, etcd no longer recognises the server, and the k3s log does not show the cause.
 */
export function compareAddress(recorded: string, facts: HostFacts): Finding {
  if (listOf(recorded).every((address) => addressEntry(address, facts)))
    return pass(ID, `The host still has the node's recorded address, ${recorded}.`);
  const present = nodeAddresses(facts).map(({ address }) => address);
  return fail(
    ID,
    `The node's recorded address is ${recorded}, but the host now has ${present.join(', ') || 'none'}.`,
    `Assign ${recorded} to the host again, as a static address or a DHCP reservation. Or restore a backup with --node-ip.`,
  );
}
