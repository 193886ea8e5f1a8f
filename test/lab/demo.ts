// What scripts/demo.sh shows.
import { spawnSync } from 'node:child_process';
import { kubernetesDirectory } from './build/tools.ts';
import type { Host } from './host/host.ts';
import { buildLab, type Lab, startLab } from './lab.ts';
import { podWithClaim } from './workloads.ts';

const introduction = `This demo runs in disposable hosts on a private network with no route out.
  Real:       the Slipway binary, systemd, Docker, kind, containerd, Kubernetes, the image registry
  Stand-ins:  k3s (it starts real Kubernetes), kind's node image, the PipeOps agent and the PipeOps service
Monitoring and the essentials are turned off.
The first run builds the hosts' files, which takes a few minutes.`;

const heading = (text: string) => console.log(`\n=== ${text}`);
const kubectl = `kubectl() { ${kubernetesDirectory()}/kubectl "$@"; }`;

/** Shows a command, and runs it as the ordinary user `dev`, who has the lab's addresses and token in the environment. */
function show(lab: Lab, host: Host, command: string) {
  console.log(`\ndev@${host.name}$ ${command}`);
  const script = ['bash', '--login', '-o', 'pipefail', '-c', `${kubectl}; ${command}`];
  const [program, ...args] = host.commandLine(script, { user: 'dev', env: lab.settings });
  const { status } = spawnSync(program, args, { stdio: ['ignore', 'inherit', 'inherit'] });
  if (status !== 0) throw new Error(`That command exited with ${status}.`);
}

async function showRegistration(lab: Lab, name: string) {
  const agent = (await lab.pipeops.connected()).find((registration) => registration.name === name);
  if (!agent) throw new Error(`No agent of the cluster "${name}" is connected to PipeOps.`);
  console.log(`\nThe stand-in PipeOps service sees ${agent.agent_id}, of cluster "${name}" (${agent.cluster_id}).`);
}

const install = (lab: Lab, variables: string) =>
  `curl -fsSL ${lab.settings.SLIPWAY_RELEASE_URL}/install.sh | ${variables} bash -s -- --yes`;

async function onKind(lab: Lab) {
  heading('A laptop with Docker: real kind');
  const laptop = await lab.host('laptop', { docker: true });
  show(lab, laptop, install(lab, 'CLUSTER_TYPE=kind CLUSTER_NAME=laptop'));
  await showRegistration(lab, 'laptop');
  show(lab, laptop, 'docker ps --format "{{.Names}}: {{.Status}}" && kubectl get pods -n pipeops-system');
  await laptop.destroy();
}

async function onK3s(lab: Lab, server: Host) {
  heading('A bare server: Slipway chooses the distribution');
  show(lab, server, install(lab, 'CLUSTER_NAME=server'));
  await showRegistration(lab, 'server');

  heading('A worker joins, with the line that `slipway cluster-info` prints');
  const info = await server.must(['bash', '-lc', 'slipway cluster-info --json'], { user: 'dev', env: lab.settings });
  show(lab, await lab.host('worker'), JSON.parse(info).join.command);
  show(lab, server, 'kubectl get nodes');

  heading('A pod with a volume, on that worker');
  const pod = podWithClaim('hello', { node: 'worker', script: 'echo hello from the worker >/data/greeting' });
  await server.write('/home/dev/hello.json', pod, { user: 'dev' });
  show(lab, server, 'kubectl apply -f hello.json && kubectl wait --for=condition=Ready pod/hello --timeout=5m');
  show(lab, server, 'kubectl get pod hello -o wide');

  heading("Uninstall: the agent goes; its identity, the cluster and the user's data stay");
  show(lab, server, 'slipway uninstall --force --keep-data');
  show(lab, server, 'kubectl get deployments,configmaps -n pipeops-system && kubectl exec hello -- cat /data/greeting');
}

async function openShell(lab: Lab, host: Host) {
  heading(`A shell on ${host.name}, as dev. The hosts stay up until you leave it.`);
  await host.must(`ln -s ${kubernetesDirectory()}/kubectl /usr/local/bin/ 2>/dev/null || true`);
  const env = { ...lab.settings, TERM: 'xterm-256color' };
  const [program, ...args] = host.commandLine(
    ['bash', '--login'],
    { user: 'dev', env },
    process.stdin.isTTY ? ['--tty'] : [],
  );
  spawnSync(program, args, { stdio: 'inherit' });
}

console.log(introduction);
await buildLab();
const lab = await startLab();
try {
  await onKind(lab);
  const server = await lab.host('server');
  await onK3s(lab, server);
  if (process.argv.includes('--shell')) await openShell(lab, server);
  heading('Done. Removing the hosts.');
} catch (error) {
  console.error(`\nThe demo failed. ${error.message}`);
  process.exitCode = 1;
} finally {
  await lab.close();
}
