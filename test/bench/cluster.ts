// The cases that need a cluster.
import { kubernetesDirectory } from '../lab/build/tools.ts';
import type { Host, Lab } from '../lab/index.ts';
import { inTurn, type Row, seconds } from './measure.ts';

const kubectl = `${kubernetesDirectory()}/kubectl`;
const APPLY = `${kubectl} apply --server-side -f agent.yaml && ${kubectl} -n pipeops-system rollout status deployment/pipeops-agent`;
/** This keeps the namespace and the agent's identity, as --keep-data does. */
const DELETE = `${kubectl} delete -f agent.yaml --selector app.kubernetes.io/name=pipeops-agent
  ${kubectl} -n pipeops-system wait --for=delete pod --all --timeout=2m`;

function renderAgent(lab: Lab, host: Host, user = 'root') {
  return host.must(`${host.slipwayPath} render | sed "s/your-token-here/$PIPEOPS_TOKEN/" >agent.yaml`, {
    user,
    env: lab.settings,
  });
}

export async function agent(lab: Lab): Promise<Row[]> {
  const { host, kubeconfig } = await lab.cluster();
  const time = (script: string) =>
    seconds(host, script, { env: { ...lab.settings, KUBECONFIG: kubeconfig, CLUSTER_TYPE: 'existing' } });
  await renderAgent(lab, host);
  const scripts = {
    install: host.slipwayPath,
    settle: `${kubectl} -n pipeops-system rollout status deployment/pipeops-agent`,
    rerun: host.slipwayPath,
    get: `${kubectl} get -f agent.yaml`,
    uninstall: `${host.slipwayPath} uninstall --force --keep-data`,
    apply: APPLY,
    remove: DELETE,
  };
  const contenders = Object.fromEntries(Object.entries(scripts).map(([name, script]) => [name, () => time(script)]));
  // The first round pulls the image and fills kubectl's cache.
  await inTurn(1, contenders);
  const took = await inTurn(11, contenders);
  await host.destroy();
  return [
    { work: 'Agent onto an existing cluster', slipway: took.install, baseline: took.apply, target: 1.1 },
    { work: 'Rerun with nothing changed, agent only', slipway: took.rerun, baseline: took.get, target: 1.5 },
    { work: 'uninstall --keep-data', slipway: took.uninstall, baseline: took.remove, target: 1.2 },
  ];
}

/** On Slipway's own k3s, with monitoring and the add-ons that a default install has. */
export async function monitored(lab: Lab): Promise<Row[]> {
  const host = await lab.host('server');
  const env = Object.fromEntries(Object.entries(lab.settings).filter(([, value]) => value !== 'false'));
  await host.must(`${host.slipwayPath} --yes`, { env });
  const { changed } = JSON.parse(await host.must(`${host.slipwayPath} --json`, { env }));
  if (changed) throw new Error('The rerun changed something.');
  const contenders = {
    rerun: () => seconds(host, host.slipwayPath, { env }),
    status: () => seconds(host, `${host.slipwayPath} status`, { env }),
    list: () =>
      seconds(host, `/opt/lab/bin/helm list -A && ${kubectl} get pods -A`, {
        env: { KUBECONFIG: '/etc/rancher/k3s/k3s.yaml' },
      }),
  };
  // The first round fills kubectl's cache.
  await inTurn(1, contenders);
  const took = await inTurn(21, contenders);
  await host.destroy();
  return [
    { work: 'Rerun with monitoring on', slipway: took.rerun, baseline: took.list, target: 1.5 },
    { work: 'status with monitoring on', slipway: took.status, baseline: took.list, target: 1.5 },
  ];
}

export async function kind(lab: Lab): Promise<Row[]> {
  const host = await lab.host('laptop', { docker: true });
  const dev = { user: 'dev', env: { ...lab.settings, CLUSTER_TYPE: 'kind' } };
  const { SLIPWAY_REGISTRY_MIRROR: mirror, SLIPWAY_CA_FILE: ca, SLIPWAY_NODE_IMAGE: image } = lab.settings;
  const extraMounts = [
    { hostPath: '/srv/certs.d', containerPath: '/etc/containerd/certs.d' },
    { hostPath: ca, containerPath: ca },
  ];
  await host.write(
    '/srv/certs.d/_default/hosts.toml',
    `[host."${mirror}"]\ncapabilities = ["pull", "resolve"]\nca = "${ca}"\n`,
  );
  await host.write(
    '/srv/kind.yaml',
    JSON.stringify({
      kind: 'Cluster',
      apiVersion: 'kind.x-k8s.io/v1alpha4',
      nodes: [{ role: 'control-plane', extraMounts }],
    }),
  );
  await renderAgent(lab, host, 'dev');
  const thenCleanUp = (script: string, cleanUp: string) => async () => {
    const took = await seconds(host, script, dev);
    await host.must(cleanUp, dev);
    return took;
  };
  const took = await inTurn(5, {
    slipway: thenCleanUp(host.slipwayPath, `${host.slipwayPath} uninstall --force --uninstall-cluster`),
    baseline: thenCleanUp(
      `/opt/lab/bin/kind create cluster --image ${image} --config /srv/kind.yaml --wait 5m && ${APPLY}`,
      '/opt/lab/bin/kind delete cluster',
    ),
  });
  await host.destroy();
  return [{ work: 'Whole install on kind', ...took, target: 1.05 }];
}

export async function apply(lab: Lab): Promise<Row[]> {
  const { host, kubeconfig } = await lab.cluster();
  let runs = 0;
  const applying = async (count: number) => {
    const name = `many-${++runs}`;
    // Each round starts with an empty receipt, which would otherwise fill up with the earlier rounds' objects.
    await host.kubectl(['-n', 'kube-system', 'delete', 'configmap', 'slipway-receipt', '--ignore-not-found']);
    const object = (n: number) =>
      JSON.stringify({ apiVersion: 'v1', kind: 'ConfigMap', metadata: { name: `map-${n}` }, data: { n: `${n}` } });
    await host.write('/root/objects.yaml', Array.from({ length: count }, (_, n) => object(n)).join('\n---\n'));
    await host.write(
      '/root/recipe.yaml',
      JSON.stringify({ name, steps: [{ apply: { file: 'objects.yaml', namespace: name } }] }),
    );
    return seconds(host, `${host.slipwayPath} app install ./recipe.yaml --yes --kubeconfig ${kubeconfig}`);
  };
  const took = await inTurn(3, { baseline: () => applying(200), slipway: () => applying(2000) });
  await host.destroy();
  return [{ work: 'Applying 2,000 objects, against 200', ...took, target: 11 }];
}
