import type { Step } from './step.ts';

export interface OrderedStep {
  step: Step;
  needs: Step[];
}

/** Each step with the steps that it needs, those first. A repeated id or a cycle is a fault in the plan. */
export function order(steps: Step[]): OrderedStep[] {
  const byId = new Map(steps.map((step) => [step.id, step]));
  if (byId.size !== steps.length) {
    throw new Error(`The plan repeats the step ${steps.find((step) => byId.get(step.id) !== step)?.id}`);
  }
  const named = (pattern: string): Step[] =>
    pattern.endsWith('.*')
      ? steps.filter(({ id }) => id.startsWith(pattern.slice(0, -1)))
      : [byId.get(pattern) ?? []].flat();

  const ordered = new Map<Step, OrderedStep>();
  const entered = new Set<Step>();
  const visit = (step: Step): void => {
    if (ordered.has(step)) return;
    if (entered.has(step)) throw new Error(`The plan has a cycle through ${step.id}`);
    entered.add(step);
    const needs = (step.needs ?? []).flatMap(named).filter((needed) => needed !== step);
    needs.forEach(visit);
    ordered.set(step, { step, needs });
  };
  steps.forEach(visit);
  return [...ordered.values()];
}
