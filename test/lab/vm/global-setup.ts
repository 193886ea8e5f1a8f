import { whyNoVm } from '../availability.ts';
import { buildLab } from '../lab.ts';
import { vmLayers } from './layers.ts';

/**
 * Builds the VMs' files first, so that this does not count towards a timeout. These tests run only on request, so they
 * never skip.
 */
export async function setup() {
  const reason = whyNoVm();
  if (reason) throw new Error(`The VM tests cannot run: ${reason}.`);
  await Promise.all([buildLab(), vmLayers()]);
}
