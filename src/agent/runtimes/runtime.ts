import { join } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { removeTree } from '../../host/delete.ts';
import { makeDirectory, removeFile, type WriteOptions, writeAtomically } from '../../host/files.ts';
import type { Settings } from '../../settings/table.ts';
import { configYaml } from '../manifests.ts';
import { SCRIPT_FILE, SUPERVISOR_SCRIPT } from '../supervisor.ts';

/** Slipway uses its own directory, so that the files of a manual install are never overwritten. */
export const HOST_CONFIG = '/etc/pipeops/slipway';
export const CONFIG_FILE = join(HOST_CONFIG, 'config.yaml');
export const TOKEN_FILE = join(HOST_CONFIG, 'token.env');
export const CA_FILE = join(HOST_CONFIG, 'ca.crt');
export const HOST_SUPERVISOR = join(HOST_CONFIG, 'supervisor');

type RuntimeName = 'docker' | 'binary';

export type HostSpec = Pick<
  Settings,
  'clusterName' | 'apiUrl' | 'agentImage' | 'agentRelease' | 'agentPort' | 'logLevel' | 'registryMirror'
> & {
  token: string;
  ca?: string;
  busyboxImage?: string;
  /** Outside a cluster the agent stores nothing, and would generate a new ID in each container. */
  agentId: string;
};

/** Slipway's agent as it is on this host. */
export interface RuntimeState {
  revision?: string;
  running: boolean;
  supervised: boolean;
  /** It has stopped at least once since it was set up. */
  crashed: boolean;
}

/** One way to run the agent outside a cluster. */
export interface AgentRuntime {
  name: RuntimeName;
  /** For example, "the Docker container pipeops-agent". */
  description: string;
  logCommand: string;
  /** Throws if this host cannot run it. */
  requireSupport(signal: AbortSignal): Promise<void>;
  find(signal: AbortSignal): Promise<RuntimeState | 'foreign' | undefined>;
  /** Fetches the image or binary, and returns the artifact for `start`. `refresh` resolves `latest` again. */
  fetch(settings: Settings, activity: Activity, refresh: boolean): Promise<string>;
  /** Returns the running image or binary as an artifact that `start` can use even after the agent is removed. */
  setAside(signal: AbortSignal): Promise<string | undefined>;
  /** Throws if the new agent would fail to start. It is called while the old agent is still running. */
  requireRoom?(spec: HostSpec, signal: AbortSignal): Promise<void>;
  storeToken(spec: HostSpec): Promise<void>;
  start(spec: HostSpec, artifact: string, revision: string, signal: AbortSignal): Promise<void>;
  /** Removes the agent but keeps the token. */
  remove(signal: AbortSignal): Promise<void>;
  storedToken(): Promise<string | undefined>;
  /** The agent's HTTP port on the loopback address. */
  port(spec: HostSpec, signal: AbortSignal): Promise<number | undefined>;
  /** What it has logged since it last started. */
  log(signal: AbortSignal): Promise<string>;
}

export function agentArguments({ logLevel }: HostSpec): string[] {
  return [`--config=${CONFIG_FILE}`, `--log-level=${logLevel}`];
}

/** `token` is omitted if the agent reads it from its environment. */
type RuntimeConfig = { port: number; token?: string };

export function hostConfigText({ agentId, clusterName, apiUrl, ca }: HostSpec, { port, token }: RuntimeConfig): string {
  return configYaml({
    agent: { id: agentId, cluster_name: clusterName, port, enable_ingress_sync: false },
    pipeops: { api_url: apiUrl, token, ...(ca && { tls: { ca_file: CA_FILE } }) },
  });
}

export async function writeConfig(spec: HostSpec, own: RuntimeConfig, options: WriteOptions): Promise<void> {
  // The directories are created first, since they would otherwise get the file's owner.
  await makeDirectory(HOST_CONFIG);
  await (spec.ca ? writeAtomically(CA_FILE, spec.ca, { mode: 0o644 }) : removeFile(CA_FILE));
  await writeAtomically(CONFIG_FILE, hostConfigText(spec, own), options);
}

/** Empties the supervisor's directory, and writes the script into it. */
export async function writeSupervisor(): Promise<void> {
  await removeTree(HOST_SUPERVISOR, 'reserved');
  await writeAtomically(join(HOST_SUPERVISOR, SCRIPT_FILE), SUPERVISOR_SCRIPT, { mode: 0o644 });
}

export function unsupported(name: RuntimeName, evidence: string, fix: string): SlipwayError {
  return new SlipwayError('agent-form-unsupported', `This host cannot run the agent with --agent-via ${name}.`, {
    evidence,
    fix,
  });
}
