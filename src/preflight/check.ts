import { type Finding, isWaived } from '../engine/findings.ts';
import type { StepContext } from '../engine/plan.ts';
import type { Receipt } from '../engine/receipt.ts';
import type { Made } from '../engine/receipt-format.ts';
import type { HostFacts } from '../host/facts/types.ts';
import type { DistroType } from '../settings/table/cluster.ts';
import type { Settings } from '../settings/table.ts';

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
  /** Where the user's configuration moves k3s's API from its usual port. */
  apiPort?: number;
  /** What the user has decided in k3s's own configuration, by option. */
  usersOptions?: Record<string, string[]>;
}

export interface Contact {
  host: string;
  /** Left out when the server answered, with whatever status. */
  failure?: { message: string; fix: string };
  /** How far this host's clock is ahead of the server's. */
  clockAheadMs?: number;
  /** Where a proxy is in use: whether the server can also be reached without it. */
  direct?: boolean;
}

/** What cannot be known without asking another machine, or a trial. Each is left out when it was not asked. */
export interface Probes {
  downloads?: Contact & { hasCache: boolean };
  api?: Contact;
  containerPolicyAvailable?: boolean;
  /** A search domain under which every name resolves. */
  wildcardDomain?: string;
  /** The median time to sync a small write, for a server that is about to get etcd. */
  syncMs?: number;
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

export function runsEtcd({ role, settings }: Pick<Situation, 'role' | 'settings'>): boolean {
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

/** A change to the host that mends a finding. */
export interface Fix {
  /** Exactly what will be done, as an order with no full stop. */
  does: string;
  /** What someone without root can ask an administrator to run. */
  command: string;
  needsReboot?: boolean;
  /** Notes each change in the receipt before it makes it, and is safe to repeat. */
  apply(context: StepContext): Promise<void>;
}

/** How one kind of receipt entry is taken back. It may have been noted and never made, or be gone already. */
export interface Undo {
  kind: string;
  title(ids: string[]): string;
  undo(entry: Made, context: StepContext): Promise<void>;
}
