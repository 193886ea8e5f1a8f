import { parse } from 'yaml';
import { imageInMirror, pullFix } from '../../download/registry.ts';
import { SlipwayError, withEvidence } from '../../engine/errors.ts';
import { type Activity, rawOutput } from '../../engine/plan.ts';
import { exec, lastLines, run, which } from '../../host/exec.ts';
import { readText, removeFile } from '../../host/files.ts';
import { AGENT, AGENT_PORT, REVISION } from '../manifests.ts';
import { COPY_BUSYBOX, NOT_SUPERVISED, SUPERVISOR_DIRECTORY, supervisorCommand, wantedBusybox } from '../supervisor.ts';
import {
  type AgentRuntime,
  agentArguments,
  CONFIG_FILE,
  HOST_CONFIG,
  HOST_SUPERVISOR,
  type HostSpec,
  TOKEN_FILE,
  unsupported,
  writeConfig,
  writeSupervisor,
} from './runtime.ts';

/** By convention no host account has this UID, so only root and the container can read the token. */
const USER = 65532;

interface DockerInspection {
  Image: string;
  Path: string;
  RestartCount: number;
  State: { Status: string; StartedAt: string };
  Config: { Labels: Record<string, string> | null };
  NetworkSettings: { Ports: Record<string, { HostPort: string }[] | null> | null };
}

async function inspect(signal: AbortSignal): Promise<DockerInspection | undefined> {
  if (!which('docker')) return undefined;
  const { code, stdout, stderr } = await exec(['docker', 'container', 'inspect', AGENT], { signal });
  if (code === 0) return (JSON.parse(stdout) as DockerInspection[])[0];
  // A stopped Docker daemon can only have a container of Slipway's if Slipway's files are on this host.
  if (/no such/i.test(stderr) || !(await DOCKER.storedToken())) return undefined;
  throw unsupported('docker', lastLines(stderr), 'Start Docker, then run the same command.');
}

/** The name under which Docker has the image, which may be the name in the mirror. */
async function findLocalImage(
  image: string,
  mirror: string | undefined,
  signal: AbortSignal,
): Promise<string | undefined> {
  for (const name of mirror ? [image, imageInMirror(image, mirror)] : [image])
    if ((await exec(['docker', 'image', 'inspect', name], { signal })).code === 0) return name;
  return undefined;
}

/** Returns the name under which Docker has it. */
async function pull(
  wanted: string,
  mirror: string | undefined,
  { signal, progress }: Activity,
  refresh: boolean,
): Promise<string> {
  const image = mirror ? imageInMirror(wanted, mirror) : wanted;
  const local = !refresh && (await findLocalImage(wanted, mirror, signal));
  if (local) return local;
  const { code, stderr } = await exec(['docker', 'pull', image], { signal, onLine: rawOutput({ progress }) });
  if (code === 0) return image;
  throw new SlipwayError('image-pull-failed', `The image ${image} cannot be pulled.`, {
    evidence: lastLines(stderr),
    fix: pullFix(image, "Check the image's name, and that Docker can reach and trusts its registry."),
  });
}

/** Copies the supervisor into the mounted directory and returns its command. The command is empty without BusyBox. */
async function supervise({ busyboxImage, registryMirror }: HostSpec, signal: AbortSignal): Promise<string[]> {
  const busybox = busyboxImage && (await findLocalImage(busyboxImage, registryMirror, signal));
  if (!busybox) return [];
  await writeSupervisor();
  const options = ['--rm', '--network=none', '--cap-drop=ALL', `--volume=${HOST_SUPERVISOR}:${SUPERVISOR_DIRECTORY}:Z`];
  await run(['docker', 'run', ...options, busybox, 'sh', '-c', COPY_BUSYBOX], { signal });
  return supervisorCommand(HOST_SUPERVISOR, AGENT_PORT, 'run');
}

export const DOCKER: AgentRuntime = {
  name: 'docker',
  description: `the Docker container ${AGENT}`,
  logCommand: `docker logs ${AGENT}`,

  async requireSupport(signal) {
    const { code, stderr } = await exec(['docker', 'ps', '--quiet'], { signal });
    if (code === 0) return;
    const evidence = code === 127 ? 'Docker is not installed.' : lastLines(stderr);
    throw unsupported('docker', evidence, 'Install and start Docker, or pass --agent-via binary.');
  },

  async find(signal) {
    const container = await inspect(signal);
    if (!container) return undefined;
    const revision = container.Config.Labels?.[REVISION];
    if (!revision) return 'foreign';
    return {
      revision,
      running: container.State.Status === 'running',
      supervised: container.Path.startsWith(HOST_SUPERVISOR),
      crashed: container.RestartCount > 0,
    };
  },

  async fetch(settings, activity, refresh) {
    const busybox = wantedBusybox(settings);
    const image = await pull(settings.agentImage, settings.registryMirror, activity, refresh);
    if (!busybox) return image;
    await pull(busybox, settings.registryMirror, activity, false).catch((error) => {
      if (!(error instanceof SlipwayError) || error.code !== 'image-pull-failed') throw error;
      activity.warn('agent.supervisor', `${NOT_SUPERVISED.message} ${withEvidence(error)} ${NOT_SUPERVISED.fix}`);
    });
    return image;
  },

  setAside: async (signal) => (await inspect(signal))?.Image,

  async storeToken(spec) {
    await writeConfig(spec, { port: AGENT_PORT, token: spec.token }, { owner: { uid: USER, gid: USER } });
    await removeFile(TOKEN_FILE);
  },

  async start(spec, image, revision, signal) {
    await DOCKER.storeToken(spec);
    const [entrypoint, ...supervisor] = await supervise(spec, signal);
    const argv = [
      'docker',
      'run',
      '--detach',
      `--name=${AGENT}`,
      '--restart=unless-stopped',
      `--label=${REVISION}=${revision}`,
      // The port has no authentication. The vendor's guide also mounts Docker's socket, which the agent never uses.
      `--publish=127.0.0.1::${AGENT_PORT}`,
      `--user=${USER}:${USER}`,
      '--cap-drop=ALL',
      '--security-opt=no-new-privileges',
      '--read-only',
      '--tmpfs=/tmp',
      `--volume=${HOST_CONFIG}:${HOST_CONFIG}:ro,Z`,
      ...(entrypoint ? [`--entrypoint=${entrypoint}`] : []),
    ];
    await run([...argv, image, ...supervisor, ...agentArguments(spec)], { signal });
  },

  async remove(signal) {
    await run(['docker', 'rm', '--force', AGENT], { signal });
  },

  storedToken: async () => parse((await readText(CONFIG_FILE)) ?? '', { logLevel: 'silent' })?.pipeops?.token,

  async port(_, signal) {
    return Number((await inspect(signal))?.NetworkSettings.Ports?.[`${AGENT_PORT}/tcp`]?.[0]?.HostPort) || undefined;
  },

  async log(signal) {
    const since = (await inspect(signal))?.State.StartedAt ?? '0';
    const { stdout, stderr } = await exec(['docker', 'logs', `--since=${since}`, '--tail=2000', AGENT], { signal });
    return `${stdout}${stderr}`;
  },
};
