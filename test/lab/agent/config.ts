import { readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { parse } from 'yaml';

const valueFlags = ['config', 'log-level', 'pipeops-url', 'token', 'cluster-name', 'agent-id'];

function fail(message: string): never {
  console.error(`Error: ${message}`);
  process.exit(1);
}

function readFlags() {
  const options = Object.fromEntries(valueFlags.map((name) => [name, { type: 'string' as const }]));
  const { values } = parseArgs({ options, strict: false });
  const unknown = Object.keys(values).find((name) => ![...valueFlags, 'in-cluster', 'help', 'h'].includes(name));
  if (unknown) fail(`unknown flag: --${unknown}`);
  if (values.help || values.h) {
    console.log(
      `Usage:\n  pipeops-agent [flags]\n\nFlags:\n${valueFlags.map((name) => `  --${name} string`).join('\n')}`,
    );
    process.exit(0);
  }
  return values as Record<string, string | undefined>;
}

function readFile(given?: string) {
  const defaults = [process.env.HOME, '/etc/pipeops', '.'].map((directory) => `${directory}/.pipeops-agent.yaml`);
  for (const path of given ? [given] : defaults) {
    try {
      const content = parse(readFileSync(path, 'utf8'));
      console.error(`Using config file: ${path}`);
      return content;
    } catch {
      // Like the real agent, this silently ignores a missing or malformed file.
    }
  }
}

/** The order of precedence is flag, environment, file, default. An empty variable is treated as unset. */
export function readConfig() {
  const flags = readFlags();
  const file = readFile(flags.config);
  const setting = (key: string, { flag = '', variable = '', fallback = '' } = {}) => {
    const inFile = key.split('.').reduce((value, part) => value?.[part], file);
    // Only a key that has a default or is in the file can be set by its derived name.
    const derived = (fallback || inFile !== undefined) && process.env[key.toUpperCase().replaceAll('.', '_')];
    return String(flags[flag] || derived || process.env[variable] || (inFile ?? fallback));
  };
  const required = (value: string, what: string) => value || fail(`${what} is required`);
  return {
    apiUrl: required(
      setting('pipeops.api_url', { flag: 'pipeops-url', variable: 'PIPEOPS_API_URL' }),
      'PipeOps API URL',
    ),
    token: required(setting('pipeops.token', { flag: 'token', variable: 'PIPEOPS_TOKEN' }), 'PipeOps token'),
    clusterName: required(
      setting('agent.cluster_name', { flag: 'cluster-name', variable: 'PIPEOPS_CLUSTER_NAME' }),
      'cluster name',
    ),
    agentId: setting('agent.id', { flag: 'agent-id', variable: 'PIPEOPS_AGENT_ID' }),
    port: Number(setting('agent.port', { fallback: '8080' })),
    truthfulReadiness: setting('agent.truthful_readiness_probe') === 'true',
    caFile: setting('pipeops.tls.ca_file'),
    skipVerify: setting('pipeops.tls.insecure_skip_verify', { fallback: 'false' }) === 'true',
    logLevel: flags['log-level'] ?? 'info',
  };
}

export type Config = ReturnType<typeof readConfig>;
