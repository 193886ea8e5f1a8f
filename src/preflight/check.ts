import { type Finding, isWaived } from '../engine/findings.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { HostFacts } from '../host/facts/types.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';
import type { Fix } from './fixes/fix.ts';
import type { Probes } from './probes.ts';

/** The cluster that a host is checked for. */
export interface Subject {
  type: DistroType;
  role: 'server' | 'worker';
  /** As `completeSettings` returns them. */
  settings: Settings;
  facts: HostFacts;
  receipt: Receipt;
  /** This cluster is already on the host, so its own ports, interfaces and disk use are no conflict. */
  present: boolean;
  monitoring: boolean;
}

export type Situation = Omit<Subject, 'receipt'> & { probes: Probes };

/** A finding, with what would mend it if Slipway can. */
export type Verdict = Finding & { remedy?: Fix };

/** Pure. Says nothing where it does not apply. */
export type Check = (situation: Situation) => Verdict | Verdict[] | undefined;

/** The first server decides the cluster's version, ranges and network backend. Any other node must follow. */
export function isFirstServer({ role, settings }: Pick<Situation, 'role' | 'settings'>): boolean {
  return role === 'server' && !settings.server;
}

export function runsEtcd({ role, settings }: Situation): boolean {
  return role === 'server' && (!!settings.clusterInit || !!settings.server);
}

/** The runtime's virtual machine, where the nodes run in one and not on this host's kernel. */
export function nodesVm(type: DistroType, { runtime }: HostFacts): HostFacts['runtime'] {
  return type !== 'k3s' && runtime?.inVm ? runtime : undefined;
}

export function mendable(level: 'warn' | 'fail', id: string, message: string, remedy: Fix): Verdict {
  return { id, level, message, remedy };
}

/** Runs checks, and turns those that `--skip-check` names into skips. */
export function judge(checks: Check[], situation: Situation): Verdict[] {
  return waive(
    checks.flatMap((check) => check(situation) ?? []),
    situation.settings,
  );
}

export function waive(verdicts: Verdict[], settings: Settings): Verdict[] {
  return verdicts.map((verdict) =>
    isWaived(verdict.id, settings)
      ? { id: verdict.id, level: 'skip', message: `Waived with --skip-check. ${verdict.message}` }
      : verdict,
  );
}

export function size(mb: number): string {
  return mb < 1024 ? `${Math.round(mb)} MB` : `${Number((mb / 1024).toFixed(1))} GB`;
}

export const count = (n: number, thing: string): string => `${n} ${thing}${n === 1 ? '' : 's'}`;

export const listed = (items: (string | number)[]): string => new Intl.ListFormat('en-GB').format(items.map(String));
