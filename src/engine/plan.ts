import type { Step } from './step.ts';

/** A list runs from top to bottom. An entry that is false or undefined is left out. */
export type Plan =
  Step | Plan[] | { parallel: Plan[] } | { background: Plan } | { following: Plan } | false | undefined;

/** They start together, and what follows waits for all of them. */
export const parallel = (...plans: Plan[]): Plan => ({ parallel: plans });

/** It starts here, and what follows does not wait for it. */
export const background = (plan: Plan): Plan => ({ background: plan });

/** What follows also waits for this, which stands earlier in the same plan. */
export const following = (plan: Plan): Plan => ({ following: plan });

/** The steps of a plan, each with the ids of those that it waits for. */
export function stepsOf(plan: Plan): Step[] {
  const steps: Step[] = [];
  const add = (part: Plan, needs: string[]): string[] => {
    if (!part) return needs;
    if (Array.isArray(part)) return part.reduce<string[]>((last, each) => add(each, last), needs);
    if ('parallel' in part) return [...new Set([...needs, ...part.parallel.flatMap((each) => add(each, needs))])];
    if ('background' in part) return add(part.background, needs) && needs;
    if ('following' in part) {
      const ids = stepsOf(part.following).map(({ id }) => id);
      const unknown = ids.find((id) => !steps.some((step) => step.id === id));
      if (unknown) throw new Error(`The plan waits for ${unknown}, which does not stand before`);
      return [...new Set([...needs, ...ids])];
    }
    steps.push({ ...part, needs: [...needs, ...(part.needs ?? [])] });
    return [part.id];
  };
  add(plan, []);
  return steps;
}
