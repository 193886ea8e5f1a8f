import { labUnavailable } from './availability.ts';
import { buildLab } from './lab.ts';

/** Builds the lab first, so that the build does not count towards any test's timeout. */
export async function setup() {
  const reason = labUnavailable();
  if (reason) console.error(`Skipping the tests that need the lab: ${reason}.`);
  else await buildLab();
}
