import { type Machine, rows } from './machine.ts';
import type { Guards } from './types.ts';

/** These match the service name, or the process name as truncated by the kernel. */
const SECURITY_AGENTS: [RegExp, string][] = [
  [/^falcon-?(sensor|d)/, 'CrowdStrike Falcon'],
  [/^(sentinelone|s1-agent)/, 'SentinelOne'],
  [/^(mdatp|wdavdaemon)/, 'Microsoft Defender'],
  [/^(cbagentd|cbdaemon)/, 'Carbon Black'],
  [/^ds_agent/, 'Trend Micro Deep Security'],
  [/^(mfetpd|mfeespd)/, 'Trellix'],
  [/^(sophos|sav-protect)/, 'Sophos'],
  [/^(traps_pmd|cortex-agent)/, 'Cortex XDR'],
  [/^(sisamd|sisips)/, 'Symantec'],
  [/^kesl/, 'Kaspersky'],
  [/^(illumio|venAgentMgr)/, 'Illumio'],
];

/**
 * Detects security software that may block a cluster. Processes are scanned only on a host where k3s is not installed
 * yet.
 */
export function readGuards(machine: Machine, hasK3s: boolean): Guards {
  const units = machine.list('/run/systemd/units').map((name) => name.replace(/^invocation:|\.service$/g, ''));
  const pids = hasK3s ? [] : machine.list('/proc').filter(Number);
  const running = [...units, ...pids.map((pid) => machine.read(`/proc/${pid}/comm`)?.trim() ?? '')];
  const wants = machine.list('/etc/systemd/system').filter((name) => name.endsWith('.wants'));
  const enabled = wants.flatMap((name) => machine.list(`/etc/systemd/system/${name}`));
  return {
    securityAgents: SECURITY_AGENTS.filter(([name]) => running.some((each) => name.test(each))).map(([, name]) => name),
    fapolicyd: running.includes('fapolicyd') ? readFapolicyd(machine) : undefined,
    hasCloudSetup: [...enabled, ...units].some((unit) => unit.startsWith('nm-cloud-setup')),
  };
}

function readFapolicyd(machine: Machine): Guards['fapolicyd'] {
  if (/^\s*permissive\s*=\s*1/m.test(machine.read('/etc/fapolicyd/fapolicyd.conf') ?? '')) return undefined;
  const text = machine.read('/etc/fapolicyd/fapolicyd.rules') ?? machine.read('/etc/fapolicyd/compiled.rules');
  if (text === undefined) return {};
  const allowed: string[] = [];
  // The first matching rule decides, so rules after one that matches every binary are ignored. k3s runs as root.
  for (const [decision = '', ...fields] of rows(text)) {
    const [, object] =
      /^(?:perm=(?:any|execute) )?(?:all|uid=0|uid=root) : (all|dir=\S+)$/.exec(fields.join(' ')) ?? [];
    if (!object || decision.startsWith('#')) continue;
    if (object === 'all') return decision.startsWith('allow') ? undefined : { allowed };
    if (decision.startsWith('allow')) allowed.push(...object.slice('dir='.length).split(','));
  }
  return undefined;
}
