import { beforeEach, expect } from 'vitest';
import { parseAllDocuments, stringify } from 'yaml';
import { toYaml, traefikCrd } from '../../lab/apps/manifests.ts';
import { publishJumpstarter, publishKleym } from '../../lab/apps/publish.ts';
import { fullRun, waitFor } from '../../lab/index.ts';
import { useSteps } from '../support/steps.ts';
import { type Bench, containerOf, NO_REAL_MANIFESTS, realManifest } from './bench.ts';

const DOMAIN = '--set base-domain=js.lab.test';
const JUMPSTARTER_VARIANTS = [
  DOMAIN,
  `${DOMAIN} --set expose=traefik --set routers=3 --set controllers=2 --set port=30443`,
  `${DOMAIN} --set expose=route --set login-tls-secret=login`,
  '--set expose=route --set operator=olm',
  `${DOMAIN} --set issuer=corp --set issuer-kind=ClusterIssuer --set acme-issuer=letsencrypt`,
  `${DOMAIN} --set cert-manager=false --set image=example.com/controller:1 --set image-pull-policy=never`,
  `${DOMAIN} --set oidc-issuer=https://id.example.com/realm --set oidc-audiences=jumpstarter,cli`,
];
const KUBENEST =
  'kubenest --set cluster-id=0b1e6a52-3c7d-4f0e-9a11-5d2c8e7f4b90 --set hub-url=wss://hub.example.com/ws';
const KLEYM = 'kleym --set trust-domain=example.org --set class-name=edge --set service-monitor=true';

export function realManifestTests(bench: Bench) {
  const { app, get } = bench;
  beforeEach((context) => context.skip(!!NO_REAL_MANIFESTS, NO_REAL_MANIFESTS));

  const rendered = async (args: string, kinds: string[]) => {
    const objects = parseAllDocuments(await bench.render(args)).map((document) => document.toJS());
    const wanted = objects.filter(({ kind }) => kinds.includes(kind));
    expect(wanted, args).not.toEqual([]);
    return wanted;
  };
  const validate = (objects: object[]) =>
    bench.kubectl('apply --server-side --force-conflicts --dry-run=server --validate=strict -f -', toYaml(objects));

  const test = useSteps();

  test.step('a recipe applies the real CRDs, among them the one of Prometheus that is too big for an annotation', async () => {
    const files = [
      'prometheus-operator/monitoring.coreos.com_prometheuses.yaml',
      'prometheus-operator/monitoring.coreos.com_servicemonitors.yaml',
      'flux/source.toolkit.fluxcd.io_gitrepositories.yaml',
      'flux/kustomize.toolkit.fluxcd.io_kustomizations.yaml',
      'argo-cd/application-crd.yaml',
      'gateway-api-inference-extension/inference.networking.k8s.io_inferencepools.yaml',
      'spire-controller-manager/spire.spiffe.io_clusterspiffeids.yaml',
    ];
    const standIns =
      'servicemonitors.monitoring.coreos.com applications.argoproj.io inferencepools.inference.networking.k8s.io clusterspiffeids.spire.spiffe.io';
    await bench.kubectl(`delete crd --ignore-not-found ${standIns}`);
    for (const file of files) await bench.write(file, realManifest(file));
    await bench.write('crds.yaml', stringify({ name: 'crds', steps: files.map((file) => ({ apply: { file } })) }));
    await app('install ./crds.yaml');
    expect(JSON.stringify(await get('crd/prometheuses.monitoring.coreos.com')).length).toBeGreaterThan(480_000);
    await bench.expectIdleRerun('./crds.yaml');
  });

  test('the real CRDs of Flux and Argo CD accept each rendering, and none prunes', async () => {
    await bench.apply(
      toYaml(['flux-system', 'argocd'].map((name) => ({ apiVersion: 'v1', kind: 'Namespace', metadata: { name } }))),
    );
    const following = [
      `jumpstarter ${DOMAIN}`,
      KLEYM,
      `${KLEYM} --set ref=main --set image=example.com/kleym:dev`,
      `${KLEYM} --set ref=6a934996ecee036563c39b12331be345941de242`,
    ];
    const objects = [];
    for (const args of following)
      objects.push(...(await rendered(`${args} --format flux`, ['GitRepository', 'Kustomization'])));
    for (const args of [...following, KUBENEST])
      objects.push(...(await rendered(`${args} --format argocd`, ['Application'])));
    await validate(objects);
    for (const { kind, spec } of objects.filter(({ kind }) => kind !== 'GitRepository')) {
      expect(kind === 'Application' ? spec.syncPolicy.automated.prune : spec.prune).toBe(false);
    }
    await expect(validate([{ ...objects[0], spec: { ...objects[0].spec, misspelt: true } }])).rejects.toThrow(
      'misspelt',
    );
  });

  test.for(fullRun ? ['v0.8.1', 'v0.9.0'] : ['v0.8.1'])(
    'Jumpstarter %s installs, accepts every variant, reruns and uninstalls',
    async (version) => {
      await bench.apply(toYaml([traefikCrd]));
      await publishJumpstarter(bench.lab, version, realManifest(`jumpstarter/operator-installer-${version}.yaml`));
      await bench.host.must('rm -rf /home/guest/.cache/slipway/downloads/*/operator-installer.yaml*');
      const operator = '-n jumpstarter-operator-system deployment/jumpstarter-operator-controller-manager';
      await app(`install jumpstarter ${DOMAIN} --set version=${version} --set cert-manager=false --set expose=traefik`);
      expect(containerOf(await get(operator)).image).toBe(
        `quay.io/jumpstarter-dev/jumpstarter-operator:${version.slice(1)}`,
      );
      await bench.expectIdleRerun('jumpstarter');

      const variants = [];
      for (const args of JUMPSTARTER_VARIANTS)
        variants.push(...(await rendered(`jumpstarter ${args} --format flux`, ['Jumpstarter'])));
      await validate(
        variants.map((each, index) => ({ ...each, metadata: { ...each.metadata, name: `variant-${index}` } })),
      );

      const { kept } = await app('uninstall jumpstarter --force');
      expect(kept.filter((line) => line.startsWith('CustomResourceDefinition')).length).toBeGreaterThanOrEqual(5);
      expect(await get(operator)).toBeUndefined();
      expect(await bench.kubectl('get clusterroles -l slipway/app=jumpstarter -o name')).toBe('');
    },
  );

  test.for(fullRun ? ['v0.8.0', 'v0.12.0'] : ['v0.12.0'])('kleym %s installs, reruns and uninstalls', async (ref) => {
    await publishKleym(
      bench.lab,
      ref,
      realManifest(`kleym/deployment-${ref}.yaml`),
      realManifest('kleym/servicemonitor-v0.12.0.yaml'),
    );
    const prometheus = {
      apiVersion: 'monitoring.coreos.com/v1',
      kind: 'Prometheus',
      metadata: { name: 'main' },
      spec: { serviceAccountName: 'scraper' },
    };
    await waitFor(() => bench.apply(toYaml([prometheus])));
    await app(`install ${KLEYM} --set ref=${ref}`);
    const { image, args } = containerOf(await get('-n kleym-system deployment/kleym-operator'));
    expect([image, args[3]]).toEqual([`ghcr.io/sonda-red/kleym-operator:${ref}`, '--trust-domain=example.org']);
    const { roleRef, subjects } = await get('clusterrolebinding/prometheus-kleym-metrics-reader');
    expect(await get(`clusterrole/${roleRef.name}`)).toBeDefined();
    expect(subjects).toMatchObject([{ namespace: 'default', name: 'scraper' }]);
    await bench.expectIdleRerun('kleym');

    expect((await app('uninstall kleym --force')).kept).toContain(
      'CustomResourceDefinition inferenceidentitybindings.kleym.sonda.red',
    );
    expect(await get('-n kleym-system deployment/kleym-operator')).toBeUndefined();
  });
}
