import { once } from 'node:events';
import { copyFile, readFile } from 'node:fs/promises';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { valid } from 'semver';
import { parse } from 'yaml';
import { AGENT_TAGS, isVendorsAgent } from '../../download/registry.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { exec, run } from '../../host/exec.ts';
import { exists, makeDirectory, readText, removeFile, writeAtomically } from '../../host/files.ts';
import { cacheDirectory } from '../../host/paths.ts';
import { thisArch } from '../../host/platform.ts';
import { unitProperties } from '../../host/systemd.ts';
import type { Settings } from '../../settings/table.ts';
import { AGENT } from '../manifests.ts';
import { SCRIPT_FILE } from '../supervisor.ts';
import {
  type AgentRuntime,
  agentArguments,
  CONFIG_FILE,
  HOST_SUPERVISOR,
  type HostSpec,
  TOKEN_FILE,
  unsupported,
  writeConfig,
  writeSupervisor,
} from './runtime.ts';

const BINARY_PATH = `/usr/local/bin/${AGENT}`;
const UNIT = `${AGENT}.service`;
const UNIT_FILE = `/etc/systemd/system/${UNIT}`;
const SCRIPT = join(HOST_SUPERVISOR, SCRIPT_FILE);
const MARK = '# Written by Slipway, revision ';

function unit(spec: HostSpec, revision: string): string {
  return `${MARK}${revision}
[Unit]
Description=PipeOps agent
Wants=network-online.target
After=network-online.target

[Service]
ExecStart=/bin/sh ${[SCRIPT, spec.agentPort, 'run', BINARY_PATH, ...agentArguments(spec)].join(' ')}
SyslogIdentifier=${AGENT}
EnvironmentFile=${TOKEN_FILE}
DynamicUser=yes
Restart=always
RestartSec=10

[Install]
WantedBy=multi-user.target
`;
}

/** Within double quotes, systemd's environment files have the shell's escapes. */
export function tokenFileText(token: string): string {
  return `PIPEOPS_TOKEN="${token.replace(/["\\$`]/g, '\\$&')}"\n`;
}

export function tokenInFile(text: string): string | undefined {
  return /^PIPEOPS_TOKEN="(.+)"$/m.exec(text)?.[1]?.replace(/\\(.)/g, '$1');
}

function shown(signal: AbortSignal): Promise<Record<string, string>> {
  return unitProperties(UNIT, ['ActiveState', 'SubState', 'NRestarts', 'InvocationID', 'FragmentPath'], signal);
}

/** Another process on the port would also respond to the health check instead of the agent. */
async function requireFreePort(port: number): Promise<void> {
  const server = createServer().listen(port);
  try {
    await once(server, 'listening');
  } catch {
    throw new SlipwayError('agent-port-taken', `Port ${port}, on which the agent listens, is in use.`, {
      fix: 'Choose another port with --agent-port.',
    });
  }
  await once(server.close(), 'close');
}

export const BINARY: AgentRuntime = {
  name: 'binary',
  description: `the service ${UNIT}`,
  logCommand: `journalctl -u ${AGENT}`,

  async requireSupport() {
    if (await exists('/run/systemd/system')) return;
    throw unsupported('binary', 'systemd is not running here.', 'Pass --agent-via docker.');
  },

  async find(signal) {
    const [text, state] = await Promise.all([readText(UNIT_FILE), shown(signal)]);
    if (!text?.startsWith(MARK))
      return text || state.FragmentPath || (await exists(BINARY_PATH)) ? 'foreign' : undefined;
    return {
      revision: text.slice(MARK.length).split('\n')[0],
      running: state.ActiveState === 'active',
      supervised: text.includes(SCRIPT),
      crashed: Number(state.NRestarts) > 0 || state.SubState === 'auto-restart' || state.ActiveState === 'failed',
    };
  },

  fetch: fetchBinary,

  async setAside() {
    if (!(await exists(BINARY_PATH))) return undefined;
    const copy = join(cacheDirectory(), `${AGENT}.previous`);
    await makeDirectory(cacheDirectory());
    await copyFile(BINARY_PATH, copy);
    return copy;
  },

  async requireRoom({ agentPort }, signal) {
    const found = await BINARY.find(signal);
    const config = parse((await readText(CONFIG_FILE)) ?? '', { logLevel: 'silent' });
    const isOwnPort = typeof found === 'object' && found.running && config?.agent?.port === agentPort;
    if (!isOwnPort) await requireFreePort(agentPort);
  },

  storeToken: ({ token }) => writeAtomically(TOKEN_FILE, tokenFileText(token)),

  async start(spec, program, revision, signal) {
    await requireFreePort(spec.agentPort);
    // The unit is written first and removed last, since its marker shows that Slipway installed the binary.
    await writeAtomically(UNIT_FILE, unit(spec, revision), { mode: 0o644 });
    await writeAtomically(BINARY_PATH, await readFile(program), { mode: 0o755 });
    await BINARY.storeToken(spec);
    await writeConfig(spec, { port: spec.agentPort }, { mode: 0o644 });
    await writeSupervisor();
    await run(['systemctl', 'daemon-reload'], { signal });
    await run(['systemctl', 'enable', '--now', UNIT], { signal });
  },

  async remove(signal) {
    await run(['systemctl', 'disable', '--now', UNIT], { signal });
    await exec(['systemctl', 'reset-failed', UNIT], { signal });
    for (const file of [BINARY_PATH, UNIT_FILE]) await removeFile(file);
    await run(['systemctl', 'daemon-reload'], { signal });
  },

  storedToken: async () => tokenInFile((await readText(TOKEN_FILE)) ?? ''),

  port: async ({ agentPort }) => agentPort,

  async log(signal) {
    const match = `_SYSTEMD_INVOCATION_ID=${(await shown(signal)).InvocationID}`;
    return (await exec(['journalctl', match, '--output=cat', '--lines=2000', '--no-pager', '--quiet'], { signal }))
      .stdout;
  },
};

const RELEASES = 'https://github.com/PipeOpsHQ/pipeops-k8-agent/releases';
const LAST_WITH_BINARIES = 'v0.0.55';

/**
 * The release to download the binary from, instead of the image. `latest` is ignored, since that release has no binary.
 */
function chosenRelease({ agentRelease }: Settings): string | undefined {
  return agentRelease === 'latest' ? undefined : agentRelease;
}

/**
 * Whether `upgrade --version` names a release. The vendor's image tags are never versions, but a custom image's may be.
 */
export function namesRelease(version: string, settings: Settings): boolean {
  return !!valid(version.toLowerCase()) && (isVendorsAgent(settings.agentImage) || !!chosenRelease(settings));
}

/** Returns the path of the agent's binary in the cache. The binary in the image is static, so it runs on any Linux. */
async function fetchBinary(settings: Settings, activity: Activity, refresh: boolean): Promise<string> {
  const release = chosenRelease(settings);
  if (release) return fromRelease(release, settings, activity);
  const { fileFromImage } = await import('../../download/crane.ts');
  return fileFromImage({ image: settings.agentImage, path: `/usr/local/bin/${AGENT}`, refresh }, settings, activity);
}

/** Any release is tried, since a mirror may contain binaries that the vendor did not publish. */
async function fromRelease(release: string, settings: Settings, activity: Activity): Promise<string> {
  const { download } = await import('../../download/download.ts');
  const assets = `${RELEASES}/download/${release}`;
  const artifact = {
    name: `the PipeOps agent ${release}`,
    url: `${assets}/${AGENT}-linux-${thisArch()}`,
    checksum: { url: `${assets}/checksums.txt` },
  };
  return download(artifact, settings, activity).catch((error) => {
    if (!(error instanceof SlipwayError) || error.code !== 'download-not-found') throw error;
    throw new SlipwayError(error.code, `There is no binary of the PipeOps agent's release ${release} to download.`, {
      evidence: error.evidence,
      fix: `Releases after ${LAST_WITH_BINARIES} have no binary. To use the binary from the image, omit the release and pass --unset agent-release, or run \`upgrade --version\` with an image tag (${AGENT_TAGS}).`,
    });
  });
}
