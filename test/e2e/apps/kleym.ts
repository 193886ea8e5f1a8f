import { expect } from 'vitest';
import { crd, inferencePoolCrd, toYaml } from '../../lab/apps/manifests.ts';
import { fullRun, waitFor } from '../../lab/index.ts';
import { changed } from '../support/slipway.ts';
import { useSteps } from '../support/steps.ts';
import { type Bench, containerOf, failed, finding } from './bench.ts';

const INSTALL = 'install kleym --set ref=v0.11.0 --set trust-domain=example.org';
const OPERATOR = '-n kleym-system deployment/kleym-operator';
const BINDINGS = 'crd/inferenceidentitybindings.kleym.sonda.red';

export function kleymTests(bench: Bench) {
  const { app, attempt, get } = bench;

  const test = useSteps();

  test('names the missing CRDs, and refuses a trust domain that would stop the operator', async () => {
    const refused = await attempt(`${INSTALL} --set service-monitor=true`);
    expect(failed(refused)).toEqual(['kleym.prerequisite.inference-pool', 'kleym.prerequisite.spire', 'kleym.metrics']);
    expect(await attempt('install kleym --set trust-domain=spiffe://example.org')).toMatchObject({
      code: 64,
      error: { code: 'bad-input' },
    });
  });

  test.stepIf(fullRun)('explains an operator that exits because the InferencePool API is missing', async () => {
    const { error } = await attempt(
      `${INSTALL} --skip-check kleym.prerequisite.inference-pool,kleym.prerequisite.spire`,
    );
    expect(error).toMatchObject({ code: 'kleym-no-inference-pool', evidence: expect.stringMatching(/^no supported/) });
  });

  test.step('installs at a tag with its prerequisites, image, trust domain, class and metrics, and reruns unchanged', async () => {
    await bench.apply(toYaml([crd('servicemonitors.monitoring.coreos.com', 'ServiceMonitor', 'v1')]));
    const done = await app(`${INSTALL} --set class-name=edge --set service-monitor=true --with-prerequisites`);
    expect(changed(done).includes('app.kleym.retry')).toBe(fullRun);
    expect(finding(done, 'kleym.metrics')).toMatchObject({
      level: 'warn',
      message: expect.stringContaining('scrapes will be refused'),
    });
    const { image, args } = containerOf(await get(OPERATOR));
    expect(image).toBe('ghcr.io/sonda-red/kleym-operator:v0.11.0');
    expect(args.slice(3)).toEqual(['--trust-domain=example.org', '--clusterspiffeid-class-name=edge']);
    expect(await get('-n kleym-system servicemonitor/operator-metrics-monitor')).toBeDefined();
    expect((await get('clusterrolebinding/prometheus-kleym-metrics-reader')).subjects).toEqual([
      { kind: 'ServiceAccount', namespace: 'monitoring', name: 'prometheus' },
    ]);
    await bench.expectIdleRerun('kleym');
    expect(failed(await attempt('install kleym --set trust-domain=other.org'))).toEqual(['kleym.trust-domain']);
  });

  test.step('restarts an operator that started before a CRD existed, and removes the metrics when they are turned off', async () => {
    const [{ metadata: pod }] = (await get('-n kleym-system pods')).items;
    await waitFor(async () => {
      await bench.kubectl(`delete crd/${inferencePoolCrd.metadata.name}`);
      await bench.apply(toYaml([inferencePoolCrd]));
      return (await get(`crd/${inferencePoolCrd.metadata.name}`)).metadata.creationTimestamp > pod.creationTimestamp;
    });
    expect(changed(await app('install kleym --set service-monitor=false'))).toContain('app.kleym.restart');
    expect(await get(`-n kleym-system pod/${pod.name}`)).toBeUndefined();
    expect(await get('clusterrolebinding/prometheus-kleym-metrics-reader')).toBeUndefined();
  });

  test('an uninstall keeps the bindings, a reinstall needs no inputs, and a purge removes them despite their finalizers', async () => {
    await bench.apply(
      toYaml([
        { apiVersion: 'kleym.sonda.red/v1alpha1', kind: 'InferenceIdentityBinding', metadata: { name: 'model' } },
      ]),
    );
    await waitFor(async () => (await get('inferenceidentitybinding/model')).metadata.finalizers);
    await app('uninstall kleym --force');
    expect([await get(OPERATOR), await get('-n spire-server configmap/spire-server')]).toEqual([undefined, undefined]);
    expect(await get('inferenceidentitybinding/model')).toBeDefined();

    await app('install kleym --with-prerequisites');
    expect(containerOf(await get(OPERATOR)).args).toContain('--trust-domain=example.org');
    await app('uninstall kleym --force --purge');
    expect([await get(BINDINGS), await get('namespace/kleym-system')]).toEqual([undefined, undefined]);
    expect(await get('crd/clusterspiffeids.spire.spiffe.io')).toBeDefined();
    expect(await get(`crd/${inferencePoolCrd.metadata.name}`)).toBeDefined();
  });
}
