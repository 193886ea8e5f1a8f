import { join } from 'node:path';
import { Command } from 'commander';
import { SIZE_NAMES } from '../../src/addons/monitoring/sizes.ts';
import { releasesFor } from '../../src/addons/plan.ts';
import { DISTROS } from '../../src/distros/list.ts';
import { readKubeYaml } from '../../src/engine/yaml.ts';
import { Kube } from '../../src/kube/client.ts';
import { openHelm, templateChart } from '../../src/kube/helm/helm.ts';
import { inNamespace, parseManifest } from '../../src/kube/helm/manifest.ts';
import { resolveSettings } from '../../src/settings/resolve.ts';
import { refusals } from './acceptance.ts';
import { brokenClaims, requestsOf } from './claims.ts';
import { ignoredKeys } from './ignored-keys.ts';

const { charts, kubeconfig, mirror, caFile } = new Command('check-charts')
  .option(
    '--charts <directory>',
    'take each chart, with its subcharts, from DIRECTORY/NAME and not from its repository',
  )
  .option('--kubeconfig <file>', 'also offer every object to this throwaway cluster, which gets CRDs for a while')
  .option('--mirror <url>', 'as for slipway install')
  .option('--ca-file <file>', 'as for slipway install')
  .parse()
  .opts();

const network = resolveSettings({ mirror, caFile });
const activity = { signal: new AbortController().signal, progress() {}, warn: console.error };
const kube = kubeconfig && (await Kube.connect({ files: [kubeconfig] }));
const capabilities = { kubeVersion: await kube?.version() };
const helm = await openHelm(network, activity);

const everything = { monitoring: true, ingress: true, metricsServer: true, vpa: true, certManager: true };
const webhook = (alertWebhook) => ({ alertWebhook, clusterName: 'shop {{ eu }}' });
const k3s = { ...DISTROS.k3s.capabilities, ours: true };
const foreign = { ours: false, ingress: false, metricsServer: false, loadBalancer: false };
const targets = [
  ...Object.values(DISTROS).map(({ type, capabilities }) => [type, { ...capabilities, ours: true }, {}]),
  ['existing', foreign, everything],
  ['existing, with a storage class', foreign, { ...everything, monitoringStorageClass: 'fast' }],
  ['existing, without volumes', foreign, { ...everything, monitoringPersistence: false }],
  ['k3s, with a webhook', k3s, { ...webhook('https://example.com/planted-secret'), caFile: 'ca.crt' }],
  ['k3s, with Slack', k3s, webhook('https://hooks.slack.com/services/T0/B0/planted-secret')],
];

const problems = [];
function report(subject, found, otherwise) {
  problems.push(...found);
  console.log(
    found.length > 0 ? found.map((each) => `FAIL ${subject}: ${each}`).join('\n') : `ok   ${subject}: ${otherwise}`,
  );
}

const render = async (release) => (await templateChart(release, network, activity, capabilities)).rendered;
const located = (release) => (charts ? { ...release, chart: { name: join(charts, release.chart.name) } } : release);

// Many targets share their values, and every rendering of a chart shares its CRDs.
const parsedFiles = new Map();
const distinct = new Map();
async function objectsOf(release) {
  const key = JSON.stringify(release);
  if (!distinct.has(key)) {
    const files = (await render(located(release))).split(/^(?=# Source: )/m);
    for (const file of files) if (!parsedFiles.has(file)) parsedFiles.set(file, parseManifest(file));
    const objects = files.flatMap((file) => parsedFiles.get(file));
    distinct.set(key, { release, objects: inNamespace(objects, release.namespace) });
  }
  return distinct.get(key).objects;
}

console.log(`Helm ${(await helm.run(['version', '--short'])).trim()}`);
for (const [label, offers, given] of targets) {
  for (const size of SIZE_NAMES) {
    const settings = resolveSettings(given);
    const rendered = {};
    for (const release of releasesFor(settings, offers, size)) rendered[release.name] = await objectsOf(release);
    const { millicores, mebibytes } = requestsOf(Object.values(rendered).flat());
    const outcome = `${Object.keys(rendered).length} releases, requesting ${millicores}m and ${mebibytes}Mi`;
    report(`${size} on ${label}`, brokenClaims(rendered, { settings, offers, size }), outcome);
  }
}

for (const [name, renderings] of Map.groupBy(distinct.values(), ({ release }) => release.name)) {
  const releases = renderings.map(({ release }) => release);
  const pinned = releases[0].chart.version;
  if (charts) {
    const [{ version }] = readKubeYaml(await helm.run(['show', 'chart', located(releases[0]).chart.name]));
    if (version !== pinned) report(name, [`the directory has version ${version}, and ${pinned} is pinned`]);
  }
  const { tried, ignored } = await ignoredKeys(releases.map(located), render);
  const found = ignored.map((key) => `the chart ignores ${key}`);
  report(`${name} ${pinned}`, found, `each of our ${tried} keys changes the result`);
}

if (kube) {
  const { offered, refused } = await refusals(
    kube,
    [...distinct.values()].flatMap(({ objects }) => objects),
  );
  report(`Kubernetes ${capabilities.kubeVersion}`, refused, `accepted all ${offered} distinct objects`);
} else {
  console.log('skip no API server saw the objects: give --kubeconfig');
}
process.exit(problems.length > 0 ? 1 : 0);
