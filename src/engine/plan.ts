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

/** Each step with those that it waits for. A repeated id, or a wait for a step that is not there, is a fault in the plan. */
export function order(plan: Plan): Map<Step, Step[]> {
  const ordered = new Map<Step, Step[]>();
  const ids = new Set<string>();
  /** Returns what the next entry of the list waits for. */
  const add = (part: Plan, needs: Step[]): Step[] => {
    if (!part) return needs;
    if (Array.isArray(part)) return part.reduce<Step[]>((last, each) => add(each, last), needs);
    if ('parallel' in part) {
      const ends = part.parallel.flatMap((each) => add(each, needs));
      return ends.length > 0 ? [...new Set(ends)] : needs;
    }
    if ('background' in part) {
      add(part.background, needs);
      return needs;
    }
    if ('following' in part) {
      const unknown = stepsOf(part.following).find((step) => !ordered.has(step));
      if (unknown) throw new Error(`The plan waits for ${unknown.id}, which does not stand before`);
      return [...new Set([...needs, ...stepsOf(part.following)])];
    }
    if (ids.has(part.id)) throw new Error(`The plan repeats the step ${part.id}`);
    ids.add(part.id);
    ordered.set(part, needs);
    return [part];
  };
  add(plan, []);
  return ordered;
}

export const stepsOf = (plan: Plan): Step[] => [...order(plan).keys()];
