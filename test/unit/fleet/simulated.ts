import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { stringify } from 'yaml';
import { readFleet } from '../../../src/fleet/file.ts';
import { checkFleet, planFleet, primaryOf } from '../../../src/fleet/plan.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { server } from '../preflight/hosts.ts';
import { factsOf } from '../preflight/machine.ts';

export const plainFacts = () => factsOf(server);

export function fleetOf(content: string | object) {
  const directory = mkdtempSync(join(tmpdir(), 'slipway-fleet-'));
  try {
    writeFileSync(join(directory, 'fleet.yaml'), typeof content === 'string' ? content : stringify(content));
    return readFleet(join(directory, 'fleet.yaml'));
  } finally {
    rmSync(directory, { recursive: true });
  }
}

/** What a fresh host at its address in the file would report. `change` alters that of one host. */
export function surveyOf(fleet, facts, change = (_surveyed, _index) => {}) {
  return fleet.hosts.map((host, index) => {
    const own = structuredClone(facts);
    own.hostname = `host-${index}`;
    own.network.addresses = [{ interface: 'eth0', address: host.ssh.host, prefix: 24 }];
    const report = { facts: own, probes: {}, held: {}, hasK3s: false, running: false };
    const surveyed = { host, clockAheadMs: 0, report };
    change(surveyed, index);
    return surveyed;
  });
}

export function planAndCheck(fleet, reached) {
  const plan = planFleet(reached, primaryOf(reached), fleet.given, fleet.given.kubernetesVersion);
  const { findings } = checkFleet(fleet, plan, resolveSettings(fleet.given));
  return { plan, findings, failed: findings.filter(({ level }) => level === 'fail') };
}

export const addresses = (count: number, from = 0) =>
  Array.from(
    { length: count },
    (_, index) => `10.0.${1 + Math.floor((index + from) / 250)}.${1 + ((index + from) % 250)}`,
  );
