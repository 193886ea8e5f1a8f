import { labUnavailable } from './availability.ts';
import { buildLab } from './lab.ts';

/** Builds the lab before any test's clock is running. */
export async function setup() {
  const reason = labUnavailable();
  if (reason) console.error(`Skipping the tests that need the lab: ${reason}.`);
  else await buildLab();
}
