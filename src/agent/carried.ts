import { secret } from '../engine/redact.ts';
import { decodeSecret } from '../kube/objects.ts';
import { type AgentConfig, configOf, type LiveAgent, variablesOf } from './live.ts';
import { CARRIED_KEY, type Carried, CONFIG_FOLDER, isForeign } from './manifests.ts';

/** Slipway sets these itself, or they name the old agent's state, or they do nothing. */
const VARIABLES_LEFT =
  /^(ENABLE_INGRESS_SYNC|AGENT_ID|PIPEOPS_(TOKEN|API_URL|CLUSTER_NAME|AGENT_ID|AUTO_INSTALL_COMPONENTS|ENABLE_STATE_PERSISTENCE|(STATE|REGISTRATION|POD|NODE)_\w+))$/;
/** Likewise; and `kubernetes` and `encryption` may hold secrets, which have no place in a ConfigMap. */
const SECTIONS_LEFT = ['logging', 'state', 'registration', 'upgrade', 'encryption', 'kubernetes'];
const OUR_MOUNTS = [CONFIG_FOLDER, '/tmp'];

/** What an adopted agent was given that Slipway has no setting for. */
export function carriedInForce(live: LiveAgent): Carried | undefined {
  if (live.deployment && isForeign(live.deployment)) return carriedFrom(live);
  const stored = live.config?.data?.[CARRIED_KEY];
  return stored ? { ...JSON.parse(stored), variables: furtherVariables(decodeSecret(live.secret)) } : undefined;
}

function carriedFrom(live: LiveAgent): Carried {
  const { containers, volumes = [], ...pod } = live.deployment?.spec?.template.spec ?? { containers: [] };
  const { imagePullSecrets, nodeSelector, tolerations, affinity, priorityClassName, hostAliases, dnsConfig } = pod;
  const { resources, volumeMounts = [] } = containers[0] ?? {};
  // Renamed, so that none can clash with a volume of Slipway's.
  const renamed = <T extends { name: string }>(each: T): T => ({ ...each, name: `adopted-${each.name}`.slice(0, 63) });
  const mounts = volumeMounts.filter(
    ({ mountPath }) => !OUR_MOUNTS.includes(mountPath) && mountPath !== `${CONFIG_FOLDER}/config.yaml`,
  );
  const carried = {
    config: withoutOwnKeys(configOf(live)),
    pod: { imagePullSecrets, nodeSelector, tolerations, affinity, priorityClassName, hostAliases, dnsConfig },
    resources: resources?.limits || resources?.requests ? resources : undefined,
    volumes: volumes.filter(({ name }) => mounts.some((mount) => mount.name === name)).map(renamed),
    mounts: mounts.map(renamed),
  };
  return { ...JSON.parse(JSON.stringify(carried)), variables: furtherVariables(variablesOf(live)) };
}

function withoutOwnKeys(config: AgentConfig): AgentConfig {
  const kept = Object.fromEntries(Object.entries(config).filter(([name]) => !SECTIONS_LEFT.includes(name)));
  const { agent, pipeops } = kept as Record<string, Record<string, object> | undefined>;
  // The CA goes into Slipway's own file, which `--unset ca-file` can take away.
  const tls = pipeops?.tls && { ...pipeops.tls, ca_file: undefined };
  return { ...kept, agent: { ...agent, id: undefined }, pipeops: { ...pipeops, token: undefined, tls } };
}

function furtherVariables(variables: Record<string, string>): Record<string, string> {
  const names = Object.keys(variables).filter((name) => !VARIABLES_LEFT.test(name));
  for (const name of names) if (/TOKEN|SECRET|PASSWORD/i.test(name)) secret(variables[name] ?? '');
  return Object.fromEntries(names.sort().map((name) => [name, variables[name] ?? '']));
}
