import { parse } from 'yaml';
import { imageInMirror, pullFix } from '../../../download/registry.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { exec, lastLines, run, which } from '../../../host/exec.ts';
import { readText, removeFile } from '../../../host/files.ts';
import { AGENT, AGENT_PORT, REVISION } from '../manifests.ts';
import {
  agentArguments,
  CONFIG_FILE,
  HOST_CONFIG,
  type HostForm,
  TOKEN_FILE,
  unsupported,
  writeConfig,
} from './host-form.ts';

/** By convention no account of a host has this number, so only root and the container can read the token. */
const USER = 65532;

interface Container {
  Image: string;
  RestartCount: number;
  State: { Status: string; StartedAt: string };
  Config: { Labels: Record<string, string> | null };
  NetworkSettings: { Ports: Record<string, { HostPort: string }[] | null> | null };
}

async function inspect(signal: AbortSignal): Promise<Container | undefined> {
  if (!which('docker')) return undefined;
  const { code, stdout, stderr } = await exec(['docker', 'container', 'inspect', AGENT], { signal });
  if (code === 0) return (JSON.parse(stdout) as Container[])[0];
  // Only with Slipway's files here can a daemon that is down be hiding Slipway's container.
  if (/no such/i.test(stderr) || !(await DOCKER.storedToken())) return undefined;
  throw unsupported('docker', lastLines(stderr), 'Start Docker, then run the same command.');
}

export const DOCKER: HostForm = {
  name: 'docker',
  description: `the Docker container ${AGENT}`,
  logCommand: `docker logs ${AGENT}`,

  async requireSupport(signal) {
    const { code, stderr } = await exec(['docker', 'ps', '--quiet'], { signal });
    if (code === 0) return;
    const evidence = code === 127 ? 'Docker is not installed.' : lastLines(stderr);
    throw unsupported('docker', evidence, 'Install and start Docker, or give --agent-via binary.');
  },

  async find(signal) {
    const container = await inspect(signal);
    if (!container) return undefined;
    const revision = container.Config.Labels?.[REVISION];
    if (!revision) return 'foreign';
    return { revision, running: container.State.Status === 'running', crashed: container.RestartCount > 0 };
  },

  async fetch({ agentImage, registryMirror }, { signal, progress }, refresh) {
    const image = registryMirror ? imageInMirror(agentImage, registryMirror) : agentImage;
    for (const name of refresh ? [] : [agentImage, image]) {
      if ((await exec(['docker', 'image', 'inspect', name], { signal })).code === 0) return name;
    }
    const { code, stderr } = await exec(['docker', 'pull', image], { signal, onLine: (line) => progress(line) });
    if (code === 0) return image;
    throw new SlipwayError('image-pull-failed', `The image ${image} cannot be pulled.`, {
      evidence: lastLines(stderr),
      fix: pullFix(image, "Check the image's name, and that Docker reaches and trusts its registry."),
    });
  },

  setAside: async (signal) => (await inspect(signal))?.Image ?? '',

  async storeToken(spec) {
    await writeConfig(spec, { port: AGENT_PORT, token: spec.token }, { owner: { uid: USER, gid: USER } });
    await removeFile(TOKEN_FILE);
  },

  async start(spec, image, revision, signal) {
    await DOCKER.storeToken(spec);
    const argv = [
      ...[
        'docker',
        'run',
        '--detach',
        `--name=${AGENT}`,
        '--restart=unless-stopped',
        `--label=${REVISION}=${revision}`,
      ],
      // The port has no login. The vendor's guide also mounts Docker's socket, which the agent never uses.
      `--publish=127.0.0.1::${AGENT_PORT}`,
      ...[
        `--user=${USER}:${USER}`,
        '--cap-drop=ALL',
        '--security-opt=no-new-privileges',
        '--read-only',
        '--tmpfs=/tmp',
      ],
      `--volume=${HOST_CONFIG}:${HOST_CONFIG}:ro,Z`,
    ];
    await run([...argv, image, ...agentArguments(spec)], { signal });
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
