import { expect, test } from 'vitest';
import type { Outcome, StepKind, StepResult } from '../../../src/engine/plan.ts';
import { plannedTitles } from '../../../src/fleet/remote.ts';

const step = (kind: StepKind, outcome: Outcome): StepResult => ({
  id: kind,
  title: kind,
  kind,
  outcome,
  needs: [],
  ms: 0,
});

test("a host's plan is empty only if no step would run", () => {
  expect(plannedTitles([step('change', 'unchanged'), step('record', 'unchanged')])).toEqual([]);
  expect(plannedTitles([step('change', 'unchanged'), step('record', 'planned')])).toEqual(['record']);
  expect(plannedTitles([step('change', 'planned'), step('record', 'planned')])).toEqual(['change']);
});
