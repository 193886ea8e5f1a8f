// The text for steps: one result, a plan, and the count at the end of a run.

import { type Outcome, type Restart, type StepKind, type StepResult, worthListing } from '../engine/plan.ts';
import { INTERRUPTED, NOT_REACHED } from '../engine/runner.ts';
import { fold, paint, type Style } from './output.ts';

type Label = [word: string, style: Style];

export const LABEL_WIDTH = 7;

const RAN: Record<StepKind, Label> = {
  change: ['changed', 'green'],
  download: ['fetched', 'cyan'],
  check: ['passed', 'cyan'],
  record: ['recorded', 'dim'],
};
const DID_NOT_RUN: Record<Exclude<Outcome, 'changed'>, Label> = {
  unchanged: ['unchanged', 'dim'],
  skipped: ['skipped', 'yellow'],
  planned: ['planned', 'cyan'],
  failed: ['FAILED', 'red'],
};

const RESTARTS: Record<Restart, string> = {
  api: 'The Kubernetes API is down while k3s restarts. Pods keep running.',
  kubelet: "This node's kubelet restarts. Pods keep running.",
  pods: 'This may restart pods.',
  node: 'Every pod on this node restarts. On a server, the Kubernetes API restarts too.',
};

export function labelled([word, style]: Label, title: string, aside?: string): string {
  const label = paint('stderr', style, word.padEnd(LABEL_WIDTH));
  return `${label} ${fold('stderr', title, Math.max(word.length, LABEL_WIDTH) + 1, aside && `(${aside})`)}`;
}

export function describeResult({ outcome, kind, title, ms, reason }: StepResult): string {
  if (reason === INTERRUPTED) return labelled(['stopped', 'yellow'], title);
  if (outcome !== 'changed') return labelled(DID_NOT_RUN[outcome], title, reason);
  return labelled(RAN[kind], title, ms >= 1000 ? describeDuration(ms) : undefined);
}

function describeDuration(ms: number): string {
  const seconds = Math.round(ms / 1000);
  return seconds < 100 ? `${(ms / 1000).toFixed(1)} s` : `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

/** The result of a dry run. It is empty if no step would run. */
export function describePlan(steps: StepResult[]): string {
  const listed = worthListing(steps);
  const section = (heading: string, conditional: boolean): string[] => {
    const items = listed
      .filter((step) => !!step.conditional === conditional)
      .map(({ title, restarts }) => `  - ${fold('stderr', restarts ? `${title}\n${RESTARTS[restarts]}` : title, 4)}`);
    return items.length > 0 ? [heading, ...items] : [];
  };
  return [...section('Plan', false), ...section('Only if needed after those changes', true)].join('\n');
}

const counted = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? '' : 's'}`;

export function describeTotals(
  steps: StepResult[],
  ms: number,
  { dryRun, verbose, hasFailed }: { dryRun: boolean; verbose: boolean; hasFailed: boolean },
): string {
  const having = (outcome: Outcome, kind?: StepKind): StepResult[] =>
    steps.filter((step) => step.outcome === outcome && step.reason !== INTERRUPTED && (!kind || step.kind === kind));
  const ifAny = (outcome: Outcome, kind: StepKind | undefined, noun: string): string | false =>
    having(outcome, kind).length > 0 && counted(having(outcome, kind).length, noun);
  const changes = having(dryRun ? 'planned' : 'changed', 'change');
  const unsure = changes.filter(({ conditional }) => conditional).length;
  const totals = [
    (changes.length > 0 ? counted(changes.length - unsure, 'change') : 'no changes') + (dryRun ? ' planned' : ''),
    unsure > 0 && `and ${unsure} more if needed`,
    ifAny('changed', 'download', 'download'),
    ifAny('changed', 'check', 'check'),
    ifAny('failed', undefined, 'failure'),
  ];
  const line = `${hasFailed ? 'Stopped after' : 'Finished in'} ${describeDuration(ms)}: ${totals.filter(Boolean).join(', ')}.`;
  const unreached = steps.filter(({ reason }) => reason === NOT_REACHED).length;
  if (hasFailed) return unreached > 0 ? `${line} ${counted(unreached, 'step')} did not run.` : line;
  const idle = having('unchanged').length;
  const hint = verbose ? '' : `; --verbose lists ${idle === 1 ? 'it' : 'them'}`;
  return idle > 0 ? `${line}\n${counted(idle, 'step')} had nothing to do${hint}.` : line;
}
