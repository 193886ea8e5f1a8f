import type { Plan } from './plan.ts';

/** A plan that takes things away, with the lists that the user is shown first. */
export interface Removal {
  removes: string[];
  keeps: string[];
  plan: Plan;
}

/** One after the other. */
export function combine(...removals: Partial<Removal>[]): Removal {
  return {
    removes: removals.flatMap(({ removes = [] }) => removes),
    keeps: removals.flatMap(({ keeps = [] }) => keeps),
    plan: removals.map(({ plan }) => plan),
  };
}
