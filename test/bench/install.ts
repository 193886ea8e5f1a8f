// The default install on k3s, over a link like a user's, with downloads of the real sizes.
import { componentsFor } from '../../src/bundle/contents.ts';
import { mergeValues } from '../../src/engine/values.ts';
import type { Release } from '../../src/kube/helm/release.ts';
import { resolveSettings } from '../../src/settings/resolve.ts';
import { kubernetesDirectory } from '../lab/build/tools.ts';
import type { Host, Lab } from '../lab/index.ts';
import { must } from '../lab/process.ts';
import { requireLinkTools, slowLink } from './link.ts';
import { inTurn, type Row, seconds } from './measure.ts';
import { padLab } from './padding.ts';
import { profile } from './profile.ts';

const LINK = { megabits: 100, delayMs: 20 };
const SCALE = Number(process.env.SLIPWAY_BENCH_SCALE ?? 1);
const ROUNDS = Number(process.env.SLIPWAY_BENCH_ROUNDS ?? 1);
const PROBE_BYTES = 50e6;

const kubectl = `${kubernetesDirectory()}/kubectl --kubeconfig /etc/rancher/k3s/k3s.yaml`;
/** Their images count as needed bytes, so both contenders wait for k3s's own pods too. */
const SYSTEM_PODS = `${kubectl} -n kube-system wait --for=condition=Available deployment --all --timeout=10m`;
const LAB_TURNS_OFF = /^(INSTALL_MONITORING|SLIPWAY_(INGRESS|METRICS_SERVER|VPA|CERT_MANAGER))$/;

/** Writes the files that a user would have prepared, and returns the commands, with the same versions and values. */
async function byHand(lab: Lab, host: Host, releases: Release[]) {
  const { SLIPWAY_MIRROR: mirror, SLIPWAY_CA_FILE: ca, K3S_VERSION, HELM_VERSION } = lab.settings;
  const registries = {
    mirrors: { '*': { endpoint: [lab.registry.url] } },
    configs: { [new URL(lab.registry.url).host]: { tls: { ca_file: ca } } },
  };
  await host.write('/etc/rancher/k3s/registries.yaml', JSON.stringify(registries));
  await host.must(`${host.slipwayPath} render | sed "s/your-token-here/$PIPEOPS_TOKEN/" >agent.yaml`, {
    env: lab.settings,
  });
  for (const { name, values } of releases) await host.write(`/root/${name}.yaml`, JSON.stringify(mergeValues(values)));
  const helmInstall = ({ name, namespace, chart }: Release) =>
    `linux-amd64/helm install ${name} ${name} --repo ${chart.repository.replace('https:/', mirror)} --ca-file ${ca} \\
      --version ${chart.version} -n ${namespace} --create-namespace -f /root/${name}.yaml --wait --timeout 10m`;
  const monitoring = releases[0].namespace;
  return `export CURL_CA_BUNDLE=${ca} KUBECONFIG=/etc/rancher/k3s/k3s.yaml
    curl -fsS ${mirror}/raw.githubusercontent.com/k3s-io/k3s/${K3S_VERSION}/install.sh |
      INSTALL_K3S_VERSION=${K3S_VERSION} GITHUB_URL=${mirror}/github.com/k3s-io/k3s/releases sh -
    curl -fsS ${mirror}/get.helm.sh/helm-${HELM_VERSION}-linux-amd64.tar.gz | tar -xz
    ${kubectl} create namespace ${monitoring}
    ${kubectl} -n ${monitoring} create secret generic grafana-admin \\
      --from-literal admin-user=admin --from-literal admin-password=benchmark
    ${releases.map(helmInstall).join('\n')}
    ${kubectl} apply --server-side -f agent.yaml
    ${kubectl} -n pipeops-system rollout status deployment/pipeops-agent`;
}

/** Measures the link with one download, headers and slow start included. */
async function measuredMegabits(lab: Lab) {
  await lab.mirror.publish({ 'link.test/probe': new Uint8Array(PROBE_BYTES) });
  const host = await lab.host('probe');
  const link = await slowLink(lab, host.address, LINK);
  const curl = `curl -fsS -m 60 --cacert /opt/lab/ca.crt -o /dev/null ${lab.mirror.url}/link.test/probe`;
  const took = await seconds(host, curl);
  const megabits = (link.received() * 8) / 1e6 / took;
  await host.stop();
  return megabits;
}

export async function install(lab: Lab): Promise<Row[]> {
  requireLinkTools();
  const releases = componentsFor(resolveSettings({}));
  const { neededBytes, hostFiles } = await padLab(lab, releases, SCALE);
  const megabits = await measuredMegabits(lab);
  const env = Object.fromEntries(Object.entries(lab.settings).filter(([name]) => !LAB_TURNS_OFF.test(name)));
  const received: Record<string, number> = {};
  let hosts = 0;

  const onNewHost = (name: string, prepare: (host: Host) => Promise<string>) => async () => {
    const host = await lab.host(`server${++hosts}`);
    for (const [path, text] of Object.entries(hostFiles)) await host.write(path, text);
    const script = await prepare(host);
    const link = await slowLink(lab, host.address, LINK);
    // Neither contender waits for the disk to write what the other one downloaded.
    await must(['sync', '-f', lab.bridge.directory]);
    const recording = profile(link.received);
    const took = await seconds(host, `${script}\n${SYSTEM_PODS}`, { env }).finally(recording.stop);
    const log = await host.run('cat /var/lib/slipway/logs/*');
    console.error(`${name}, ${took.toFixed(1)} s:\n${recording.describe(log.stdout)}\n`);
    received[name] = link.received();
    if (received[name] < neededBytes) throw new Error(`${name} received fewer bytes than were counted as needed.`);
    await host.stop();
    return took;
  };
  const took = await inTurn(ROUNDS, {
    slipway: onNewHost('Slipway', async (host) => `${host.slipwayPath} install --yes`),
    byHand: onNewHost('By hand', (host) => byHand(lab, host, releases)),
  });

  const inMb = (bytes: number) => `${Math.round(bytes / 1e6)} MB`;
  return [
    {
      work: "Default install, against its bytes at the link's speed",
      slipway: took.slipway,
      baseline: (neededBytes * 8) / (LINK.megabits * 1e6),
      target: 1.3,
      note: `${inMb(neededBytes)} needed, ${inMb(received.Slipway)} on the link, which measured ${megabits.toFixed(0)} Mbit/s`,
    },
    {
      work: 'Default install, against the same parts by hand',
      slipway: took.slipway,
      baseline: took.byHand,
      target: 0.6,
      note: `${inMb(received['By hand'])} on the link by hand`,
    },
  ];
}
