import { expect } from 'vitest';
import { crd, deployment, idle, toYaml, traefikCrd } from '../../lab/apps/manifests.ts';
import { fullRun, waitFor } from '../../lab/index.ts';
import { useSteps } from '../support/steps.ts';
import { type Bench, containerOf, failed, finding } from './bench.ts';

const INSTALL = 'install jumpstarter --set base-domain=js.lab.test';
const OPERATOR = '-n jumpstarter-operator-system deployment/jumpstarter-operator-controller-manager';
const RESOURCE = '-n jumpstarter-lab jumpstarter/jumpstarter';

export function jumpstarterTests(bench: Bench) {
  const { app, attempt, get } = bench;

  const test = useSteps();

  test.step('reports the missing prerequisites, and changes nothing', async () => {
    const controller = deployment('controller', { 'app.kubernetes.io/name': 'ingress-nginx' }, idle);
    controller.spec.replicas = 0;
    const nginx = {
      apiVersion: 'networking.k8s.io/v1',
      kind: 'IngressClass',
      metadata: { name: 'nginx' },
      spec: { controller: 'k8s.io/ingress-nginx' },
    };
    await bench.apply(toYaml([nginx, controller, traefikCrd]));
    const before = await bench.footprint();

    const refused = await attempt(
      'install jumpstarter --set base-domain=nowhere.example --set ingress-class=nginx --set issuer=corp --set operator=olm',
    );
    expect(failed(refused)).toEqual(
      ['prerequisite.cert-manager', 'passthrough', 'issuer', 'olm'].map((id) => `jumpstarter.${id}`),
    );
    expect(finding(refused, 'jumpstarter.passthrough').fix).toContain('--enable-ssl-passthrough');
    expect(finding(refused, 'jumpstarter.dns')).toMatchObject({
      level: 'warn',
      message: expect.stringContaining('grpc.nowhere.example'),
    });
    expect(failed(await attempt(`${INSTALL} --set expose=route --set cert-manager=false`))).toEqual([
      'jumpstarter.ingress',
    ]);
    expect(await bench.footprint()).toEqual(before);

    containerOf(controller).args = ['--enable-ssl-passthrough'];
    await bench.apply(toYaml([controller]));
    await app(`${INSTALL} --set ingress-class=nginx --with-prerequisites --dry-run`);
  });

  test.runIf(fullRun)("reports the operator's own error when the operator writes no condition", async () => {
    const { error } = await attempt(`${INSTALL} --skip-check jumpstarter.prerequisite.cert-manager --timeout 40s`);
    expect(error).toMatchObject({ code: 'jumpstarter-not-ready', evidence: expect.stringContaining('kind "Issuer"') });
  });

  test.step('installs on Traefik with its image pinned and cert-manager first, and reruns unchanged', async () => {
    await app(`${INSTALL} --set routers=2 --with-prerequisites`);
    expect(containerOf(await get(OPERATOR)).image).toBe('quay.io/jumpstarter-dev/jumpstarter-operator:0.9.0');
    expect((await get(RESOURCE)).spec.routers.grpc.endpoints).toEqual([
      { address: 'router-$(replica).js.lab.test:443', clusterIP: { enabled: true } },
    ]);
    const { spec } = await get('-n jumpstarter-lab ingressroutetcp/jumpstarter-grpc');
    expect(spec.tls).toEqual({ passthrough: true });
    expect(spec.routes.map(({ match, services: [{ name, port }] }) => `${match} ${name}:${port}`)).toEqual([
      'HostSNI(`grpc.js.lab.test`) controller-grpc:8082',
      'HostSNI(`router-0.js.lab.test`) jumpstarter-router-0:8083',
      'HostSNI(`router-1.js.lab.test`) jumpstarter-router-1:8083',
    ]);
    await bench.expectIdleRerun('jumpstarter');
  });

  test('an image that cannot be pulled fails at once, although the resource stays Ready on the old pod', async () => {
    const { error } = await attempt('install jumpstarter --set image=registry.lab.test/no/such:1');
    expect(error).toMatchObject({ code: 'jumpstarter-not-ready', message: expect.stringContaining('no/such:1') });
    expect((await get(RESOURCE)).status.conditions.at(-1)).toMatchObject({ type: 'Ready', status: 'True' });
    await app('install jumpstarter --set image=');
  });

  test.step("a failure is read from the resource's conditions, and the same command continues", async () => {
    const issuer = { apiVersion: 'cert-manager.io/v1', kind: 'ClusterIssuer', metadata: { name: 'corp' } };
    await bench.apply(toYaml([issuer]));
    const running = bench.host.spawnSlipway(
      'app install jumpstarter --set issuer=corp --set issuer-kind=clusterissuer --set expose= --set ingress-class=nginx'.split(
        ' ',
      ),
      { user: 'guest' },
    );
    await running.waitForText('The certificate issuer is not ready (IssuerReady)');
    await running.signal('SIGINT');
    expect((await running.done).code).toBe(130);

    await bench.apply(toYaml([{ ...issuer, status: { conditions: [{ type: 'Ready', status: 'True' }] } }]));
    await app('install jumpstarter');
    expect((await get(RESOURCE)).spec.controller.grpc.endpoints[0].ingress).toEqual({ enabled: true, class: 'nginx' });
    expect(await get('-n jumpstarter-lab ingressroutetcp/jumpstarter-grpc')).toBeUndefined();
  });

  test.step('cert-manager is kept while another app needs it, and an uninstall keeps the CRD and the Secrets', async () => {
    await bench.write(
      'user.yaml',
      'name: user\nprerequisites: [cert-manager]\nsteps: [{check: {crd: issuers.cert-manager.io}}]',
    );
    await app('install ./user.yaml');
    const removed = await app('uninstall jumpstarter --force');
    expect(removed.steps).toContainEqual(
      expect.objectContaining({ id: 'prerequisite.cert-manager.remove', reason: 'user needs it' }),
    );
    expect(removed.keeps).toContain('The prerequisite cert-manager, since user needs it');
    expect([await get(RESOURCE), await get(OPERATOR)]).toEqual([undefined, undefined]);
    expect(await get('-n jumpstarter-lab secret/jumpstarter-controller-secret')).toBeDefined();
    expect(await get('crd/jumpstarters.operator.jumpstarter.dev')).toBeDefined();
    expect(await get('-n cert-manager deployment/cert-manager')).toBeDefined();

    expect((await app('uninstall user --force --purge')).removes).toContain('The prerequisite cert-manager');
    expect(await get('-n cert-manager deployment/cert-manager')).toBeUndefined();
    expect(await get('clusterissuer/corp')).toBeDefined();
  });

  test('with OLM, it waits for the ClusterServiceVersion, which is removed with the Subscription', async () => {
    const olm = ['Subscription', 'ClusterServiceVersion'].map((kind) =>
      crd(`${kind.toLowerCase()}s.operators.coreos.com`, kind, 'v1alpha1'),
    );
    await bench.apply(toYaml(olm));
    const installing = app(
      'install jumpstarter --set operator=olm --set olm-namespace=default --set cert-manager=off --set issuer=',
    );

    // The test does the work of OLM and of the operator that it would start.
    const subscription = await waitFor(() => get('subscription/jumpstarter-operator'));
    expect(subscription.spec).toMatchObject({
      channel: 'alpha',
      source: 'community-operators',
      sourceNamespace: 'openshift-marketplace',
    });
    const version = {
      apiVersion: subscription.apiVersion,
      kind: 'ClusterServiceVersion',
      metadata: { name: 'js.v1' },
      status: { phase: 'Succeeded' },
    };
    await waitFor(() => bench.apply(toYaml([version])));
    await bench.kubectl('patch subscription/jumpstarter-operator --type=merge -p {"status":{"installedCSV":"js.v1"}}');
    const ready = '{"status":{"conditions":[{"type":"Ready","status":"True"}]}}';
    await waitFor(() => bench.kubectl(`patch ${RESOURCE} --subresource=status --type=merge -p ${ready}`));
    await installing;

    await app('uninstall jumpstarter --force --purge');
    for (const gone of [
      'subscription/jumpstarter-operator',
      'clusterserviceversion/js.v1',
      'namespace/jumpstarter-lab',
      'crd/jumpstarters.operator.jumpstarter.dev',
    ]) {
      expect(await get(gone), gone).toBeUndefined();
    }
  });
}
