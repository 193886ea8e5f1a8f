import type { Made } from '../../engine/receipt-format.ts';
import type { Step, StepContext } from '../../engine/step.ts';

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

export function fixStep(findingId: string, { does, apply }: Fix): Step {
  // The check has just looked.
  return { id: `fix.${findingId}`, title: does, inspect: async () => 'needed', apply };
}
