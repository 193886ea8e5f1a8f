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
  /** The settings as `completeSettings` returns them. */
  settings: Settings;
  facts: HostFacts;
  receipt: Receipt;
  /** This cluster is already on the host, so its own ports, interfaces and disk use are no conflict. */
  present: boolean;
  monitoring: boolean;
  /** Set if the user's configuration changes the port of k3s's API. */
  apiPort?: number;
  /** The options that the user has set in k3s's own configuration. */
  usersOptions?: Record<string, string[]>;
}

export interface Contact {
  host: string;
  /** This is not set if the server responded, with any status. */
  failure?: { message: string; fix: string };
  /** How far this host's clock is ahead of the server's. */
  clockAheadMs?: number;
  /** If a proxy is in use: whether the server can also be reached without it. */
  direct?: boolean;
}

/** Results that need a network request or a measurement. A field is not set if its probe did not run. */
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

/** A finding, with its fix if Slipway can apply one. */
export type Verdict = Finding & { remedy?: Fix };

/** A check is a pure function. It returns undefined if it does not apply. */
export type Check = (situation: Situation) => Verdict | Verdict[] | undefined;

/** The first server decides the cluster's version, ranges and network backend. Any other node must follow. */
export function isFirstServer({ role, settings }: Pick<Situation, 'role' | 'settings'>): boolean {
  return role === 'server' && !settings.server;
}

export function runsEtcd({ role, settings }: Pick<Situation, 'role' | 'settings'>): boolean {
  return role === 'server' && (!!settings.clusterInit || !!settings.server);
}

/** Returns the runtime's virtual machine, if the nodes run in one and not on this host's kernel. */
export function nodesVm(type: DistroType, { runtime }: HostFacts): HostFacts['runtime'] {
  return type !== 'k3s' && runtime?.inVm ? runtime : undefined;
}

export function mendable(level: 'warn' | 'fail', id: string, message: string, remedy: Fix): Verdict {
  return { id, level, message, remedy };
}

/** Runs the checks, and marks the findings that are listed in `--skip-check` as skipped. */
export function judge(checks: Check[], situation: Situation): Verdict[] {
  return waive(
    checks.flatMap((check) => check(situation) ?? []),
    situation.settings,
  );
}

export function waive(verdicts: Verdict[], settings: Settings): Verdict[] {
  return verdicts.map((verdict) =>
    isWaived(verdict.id, settings)
      ? { id: verdict.id, level: 'skip', message: `Skipped with --skip-check. ${verdict.message}` }
      : verdict,
  );
}

export function size(mb: number): string {
  return mb < 1024 ? `${Math.round(mb)} MB` : `${Number((mb / 1024).toFixed(1))} GB`;
}

export const count = (n: number, thing: string): string => `${n} ${thing}${n === 1 ? '' : 's'}`;

/** `Intl.ListFormat` gives the same, but takes milliseconds to load. */
export const listed = (items: (string | number)[]): string =>
  items.length > 1 ? `${items.slice(0, -1).join(', ')} and ${items.at(-1)}` : items.join('');

/** A change to the host that fixes a finding. */
export interface Fix {
  /** Exactly what will be done, in the imperative and without a full stop. */
  does: string;
  /** What someone without root can ask an administrator to run. */
  command: string;
  needsReboot?: boolean;
  /** Records each change in the receipt before making it, and is idempotent. */
  apply(context: StepContext): Promise<void>;
}

/** Undoes one kind of receipt entry. The change may have been recorded but never applied, or may already be undone. */
export interface Undo {
  kind: string;
  title(ids: string[]): string;
  undo(entry: Made, context: StepContext): Promise<void>;
}
