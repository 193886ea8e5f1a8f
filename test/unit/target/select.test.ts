import { readFileSync } from 'node:fs';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { resolveSettings } from '../../../src/settings/resolve.ts';
import { layerSettings } from '../../../src/target/host-settings.ts';
import { parseUninstalled } from '../../../src/target/known.ts';
import {
  FROM_KUBECONFIG,
  isSameCluster,
  K3S,
  selectCluster,
  selectFromTraces,
  selectsHostAgent,
  worthChoosing,
} from '../../../src/target/select.ts';
import { withSettings } from '../../../src/target/target.ts';

const RUNS = { seed: Number(process.env.SLIPWAY_TEST_SEED ?? 1), numRuns: 2_000 };
const maybe = (arbitrary) => fc.option(arbitrary, { nil: undefined, freq: 2 });
const name = fc.constantFrom('pipeops', 'dev', 'other');
const context = fc.constantFrom('staging', 'prod', 'slipway-k3s');
const container = fc.record({ type: fc.constantFrom('k3d', 'kind', 'minikube'), name });
const remote = context.map((context) => ({ type: 'existing', name: `uid-${context}`, uid: `uid-${context}`, context }));
const clusters = (arbitrary) => fc.uniqueArray(arbitrary, { maxLength: 3, selector: (each) => each.type + each.name });
const known = clusters(fc.oneof(fc.constant(K3S), container, remote));
const overrides = fc.record({
  clusterType: maybe(fc.constantFrom('auto', 'existing', 'k3s', 'k3d', 'kind', 'minikube')),
  context: maybe(context),
  kindClusterName: maybe(name),
  uninstallCluster: maybe(fc.boolean()),
});

/** What is selected, where a refusal selects nothing. */
function unlessAmbiguous(select) {
  try {
    return select();
  } catch (error) {
    expect(error.code).toBe('ambiguous-cluster');
    return undefined;
  }
}

describe('which cluster is meant', () => {
  test('a context that is named with no distribution is used, whatever this host knows', () => {
    const check = (context, clusterType, known, hasHostAgent) => {
      const settings = resolveSettings({ context, clusterType });
      expect(selectCluster(settings, known)).toBe(FROM_KUBECONFIG);
      expect(selectsHostAgent({ context, clusterType }, settings, hasHostAgent)).toBe(false);
    };
    fc.assert(fc.property(context, maybe(fc.constantFrom('auto', 'existing')), known, fc.boolean(), check), RUNS);
  });

  test('the choice is of the type and name that were given, and does not depend on the order of the records', () => {
    const check = (given, known) => {
      const settings = resolveSettings(given);
      const chosen = unlessAmbiguous(() => selectCluster(settings, known));
      expect(unlessAmbiguous(() => selectCluster(settings, known.toReversed()))).toEqual(chosen);
      if (chosen && settings.clusterType !== 'auto') expect(chosen.type).toBe(settings.clusterType);
      if (chosen?.type === 'kind' && given.kindClusterName) expect(chosen.name).toBe(given.kindClusterName);
    };
    fc.assert(fc.property(overrides, known, check), RUNS);
  });

  test('with nothing named it is the only known cluster, and never one of two', () => {
    const check = (known) => {
      const select = () => selectCluster(resolveSettings(), known);
      if (known.length > 1) expect(select).toThrow(/This host knows \d clusters/);
      else expect(select()).toEqual(known[0]);
    };
    fc.assert(fc.property(known, check), RUNS);
  });
});

describe('the record of a failed create', () => {
  const choose = (given, real, phantoms) =>
    selectCluster(resolveSettings(given), worthChoosing(resolveSettings(given), real, phantoms));

  test('neither makes a choice ambiguous, nor replaces a cluster', () => {
    const check = (real, phantoms) => {
      const chosen = choose({}, real ? [real] : [], phantoms);
      expect(chosen).toEqual(real ?? phantoms[0]);
    };
    fc.assert(fc.property(maybe(fc.oneof(fc.constant(K3S), container, remote)), clusters(container), check), RUNS);
  });

  test('can still be selected by its name, so that its removal never acts on another cluster', () => {
    const second = { type: 'kind', name: 'second' };
    expect(choose({ clusterType: 'kind' }, [K3S], [second])).toEqual(second);
    expect(() => choose({ kindClusterName: 'second' }, [K3S], [second])).toThrow(/knows 2 clusters/);
  });
});

describe('an uninstall with no record', () => {
  test('uses the current context on a machine that never had a record, unless a cluster is to be removed', () => {
    const traces = { unrecorded: [], currentContext: 'prod' };
    expect(selectFromTraces(resolveSettings(), traces)).toBe(FROM_KUBECONFIG);
    expect(selectFromTraces(resolveSettings({ uninstallK3s: true }), traces)).toBeUndefined();
  });

  test('does not use the current context when sudo is added or dropped, and the other account has the record', () => {
    const traces = { unrecorded: [], currentContext: 'prod', isKnownToOtherAccount: true };
    expect(selectFromTraces(resolveSettings(), traces)).toBeUndefined();
  });

  test('format 1 of the record is read completely, and a damaged one names no cluster', () => {
    const text = readFileSync(new URL('../../fixtures/uninstalled/format-1.json', import.meta.url), 'utf8');
    expect(parseUninstalled(text)).toEqual(JSON.parse(text).cluster);
    expect(parseUninstalled('{"format":1,"cluster":5}')).toBeUndefined();
  });

  test('never switches from the cluster of the last uninstall to another', () => {
    const uninstalled = fc.oneof(fc.constantFrom(K3S, { type: 'host', name: 'agent' }), container, remote);
    const traces = fc.record({ unrecorded: clusters(container), uninstalled, currentContext: maybe(context) });
    const check = (uninstallCluster, traces) => {
      const chosen = selectFromTraces(resolveSettings({ uninstallCluster }), traces);
      // With its UID, so that a context of the same name which now leads elsewhere is refused.
      if (chosen) expect(chosen).toEqual(traces.uninstalled);
    };
    fc.assert(fc.property(fc.boolean(), traces, check), RUNS);
  });
});

describe('whether a context leads to the cluster on this host', () => {
  // A restored copy has the original's UID and CA. A tunnel can listen on any port that is free.
  const world = fc
    .record({
      localPort: fc.constantFrom(6443, 7443),
      localRuns: fc.boolean(),
      leadsTo: fc.constantFrom('local', 'copy', 'other'),
      isTunnel: fc.boolean(),
      port: fc.constantFrom(6443, 7443, 64431),
      host: fc.constantFrom('127.0.0.1', 'localhost', '[::1]'),
      remoteAnswers: fc.boolean(),
    })
    .filter(({ leadsTo, isTunnel, port, localPort, localRuns, remoteAnswers }) => {
      const isOnLocalPort = leadsTo !== 'local' && isTunnel && port === localPort;
      // A dead tunnel to a copy, on the port of a stopped original, is the original's own kubeconfig in every respect.
      return !isOnLocalPort || (!localRuns && (remoteAnswers || leadsTo === 'other'));
    });

  test('a tunnel or a restored copy is never mistaken for it, and its own context is always recognised', () => {
    const check = ({ localPort, localRuns, leadsTo, isTunnel, port, host, remoteAnswers }) => {
      const uid = localRuns ? 'a' : undefined;
      const local = { server: `https://127.0.0.1:${localPort}`, isOnThisHost: true, uid, ca: 'a' };
      const identity = leadsTo === 'other' ? 'b' : 'a';
      const elsewhere = {
        server: `https://${isTunnel ? host : '192.0.2.9'}:${port}`,
        isOnThisHost: isTunnel,
        uid: remoteAnswers ? identity : undefined,
        ca: identity,
      };
      const context = leadsTo === 'local' ? { ...local, server: `https://${host}:${localPort}` } : elsewhere;
      expect(isSameCluster(context, local)).toBe(leadsTo === 'local');
    };
    fc.assert(fc.property(world, check), RUNS);
  });
});

test("a cluster that is at its node's own address is known by that address and its UID", () => {
  const local = { server: 'https://192.168.49.2:8443', isOnThisHost: false, uid: 'a' };
  expect(isSameCluster(local, local)).toBe(true);
  expect(isSameCluster({ ...local, uid: 'b' }, local)).toBe(false);
  expect(isSameCluster({ ...local, server: 'https://192.0.2.9:8443' }, local)).toBe(false);
});

describe("a target's settings", () => {
  test("are the overrides, over the cluster's, over the host's, over those kept with data, over the defaults", () => {
    const check = (layers: (string | undefined)[]) => {
      const [overrides, inCluster, previous, kept] = layers.map((namespace) => (namespace ? { namespace } : {}));
      const { namespace } = layerSettings({ overrides, previous, kept: { settings: kept, cluster: K3S } }, inCluster);
      expect(namespace).toBe(layers.find(Boolean) ?? resolveSettings().namespace);
    };
    fc.assert(fc.property(fc.tuple(...['a', 'b', 'c', 'd'].map((each) => maybe(fc.constant(each)))), check), RUNS);
  });

  test('cannot be edited, and a change reaches the local cluster too', () => {
    const target = withSettings({ settings: resolveSettings(), local: { site: {} } }, { agent: false });
    expect(target.local.site.settings.agent).toBe(false);
    expect(() => Object.assign(target.settings, { agent: true })).toThrow();
  });
});
