import { programIn, requireArch, verifyBundle, versionOf } from '../../bundle/open.ts';
import type { FleetInspection, FleetRun } from '../../fleet/run.ts';

/** Verifies a fleet's bundle before it is sent anywhere, and takes its k3s. Returns the check of the hosts' CPUs. */
export async function takeFleetBundle({
  given,
  payloads,
  driver,
}: FleetRun): Promise<(survey: FleetInspection) => void> {
  const path = given.bundle;
  if (!path) return () => {};
  const { signal } = driver.activity;
  driver.note(`Verifying ${path}`);
  const bundle = await verifyBundle(path, signal);
  Object.assign(given, versionOf(bundle, given));
  payloads.bundled = { platform: bundle.platform, unpack: () => programIn(path, bundle, signal) };
  return ({ reached }) => {
    for (const { host, report } of reached) requireArch(bundle, report.facts.arch, host.id);
  };
}
