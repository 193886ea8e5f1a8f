// `dashboard`: serves Grafana on the loopback address through `kubectl port-forward`.

import { setTimeout as delay } from 'node:timers/promises';
import { ENDPOINTS, GRAFANA_SECRET, STACK } from '../addons/monitoring/names.ts';
import { firstFreePort, isFree, LOOPBACK } from '../distros/containers/distro-config.ts';
import { withTimeout } from '../engine/async.ts';
import type { Caller } from '../engine/caller.ts';
import { SlipwayError } from '../engine/errors.ts';
import { secret } from '../engine/redact.ts';
import { valueAt } from '../engine/values.ts';
import { commandLine, exec, lastLines } from '../host/exec.ts';
import { invokingUser } from '../host/user.ts';
import { usersVariables } from '../host/users-variables.ts';
import { bypassProxyFor, withKubeconfig } from '../kube/child-kubeconfig.ts';
import { Kube } from '../kube/client.ts';
import { findRelease, valuesOf } from '../kube/helm/release.ts';
import type { ClusterAccess } from '../kube/kubeconfig.ts';
import { decodeSecret, SECRETS, SERVICES } from '../kube/objects.ts';
import { resolveSettings } from '../settings/resolve.ts';
import { settingsInCluster, withAim } from '../target/aim.ts';
import { locateKnown } from '../target/name.ts';
import type { Report } from './action.ts';
import { obtainClient } from './kubectl.ts';

const { service: SERVICE, port: USUAL_PORT } = ENDPOINTS.grafana;
const RECONNECT_MS = 2_000;
const READ_WITHIN_MS = 60_000;

interface Grafana {
  namespace: string;
  port: number;
  user?: string;
  password?: string;
  /** The Secret that contains the password. */
  secret: { namespace: string; name: string; key: string };
}

export async function run(caller: Caller): Promise<Report> {
  const { signal } = caller;
  const ref = await locateKnown(caller.settings);
  const shown = Promise.withResolvers<Report>();
  const forwarding = withAim(caller, ref, async ({ access, down }) => {
    if (down) throw down;
    const kube = (await Kube.connect(access)).until(withTimeout(caller.settings.timeout ?? READ_WITHIN_MS, signal));
    const settings = resolveSettings(caller.overrides, await settingsInCluster(access, signal));
    const grafana = await findGrafana(kube, settings.monitoringNamespace);
    const program = await obtainClient('kubectl', caller, ref);
    const port = await choosePort(settings.port);
    const report = { ...(await describeAccess(grafana, port)), settings, afterwards: () => ended };
    const { context, server } = kube.connection;
    const target = [`--context=${context}`, `--namespace=${grafana.namespace}`, `service/${SERVICE}`];
    const argv = [program, 'port-forward', `--address=${LOOPBACK}`, ...target, `${port}:${grafana.port}`];
    const env = ref && ref.type !== 'existing' ? bypassProxyFor(server) : {};
    await keepForwarding(caller, { argv, env, access }, () => shown.resolve(report));
  });
  // Ctrl-C is the normal way to stop, so it exits with 0.
  const ended: Promise<number> = forwarding.then(
    () => 0,
    (error) => (signal.aborted ? 0 : Promise.reject(error)),
  );
  ended.catch(() => {});
  forwarding.catch(shown.reject);
  return shown.promise;
}

async function findGrafana(kube: Kube, namespace: string): Promise<Grafana> {
  const [service, release] = await Promise.all([
    kube.get(SERVICES, SERVICE, namespace),
    findRelease(kube, { name: STACK, namespace }),
  ]);
  const port = service?.spec?.ports?.[0]?.port;
  if (!port) {
    throw new SlipwayError('no-grafana', `This cluster has no Grafana: there is no Service ${namespace}/${SERVICE}.`, {
      fix: 'Run `slipway install --monitoring`. If monitoring is in another namespace, pass --monitoring-namespace.',
    });
  }
  const admin = release && (valueAt(valuesOf(release), 'grafana', 'admin') as Record<string, string> | undefined);
  const [name, key] = [admin?.existingSecret || SERVICE, admin?.passwordKey ?? GRAFANA_SECRET.passwordKey];
  const login = decodeSecret(await kube.get(SECRETS, name, namespace));
  const user = login[admin?.userKey ?? GRAFANA_SECRET.userKey];
  return { namespace, port, user, password: secret(login[key] ?? ''), secret: { namespace, name, key } };
}

async function choosePort(given: number | undefined): Promise<number> {
  if (given === undefined) return firstFreePort(USUAL_PORT);
  if (await isFree(given)) return given;
  throw new SlipwayError('port-taken', `Port ${given} is in use by another process.`, {
    fix: 'Pass a different --port, or omit it to use the first free port.',
  });
}

async function describeAccess({ user = 'admin', password, secret }: Grafana, port: number): Promise<Report> {
  const url = `http://${LOOPBACK}:${port}`;
  const ssh = tunnelCommand((await usersVariables(['SSH_CONNECTION'])).SSH_CONNECTION, invokingUser().name, port);
  return {
    json: { dashboard: { url, port, user, passwordSecret: secret, ssh } },
    text: [
      `Grafana is at ${url}\n  User:     ${user}`,
      password
        ? { unredacted: `  Password: ${password}` }
        : `The Secret ${secret.namespace}/${secret.name} has no ${secret.key}, so the password is not known.`,
      ssh && `\nThis is an SSH session. To open that address on your own machine, run there:\n  ${ssh}`,
      '\nPress Ctrl-C to stop.',
    ],
  };
}

/** `connection` is sshd's SSH_CONNECTION: the client's address and port, then the server's. */
export function tunnelCommand(connection: string | undefined, user: string, port: number): string | undefined {
  const [, , address, sshPort = '22'] = connection?.trim().split(/\s+/) ?? [];
  const elsewhere = sshPort === '22' ? [] : ['-p', sshPort];
  return address && commandLine(['ssh', '-L', `${port}:${LOOPBACK}:${port}`, '-N', ...elsewhere, `${user}@${address}`]);
}

/**
 * kubectl forwards to one pod, so it is restarted when that pod is deleted. Only a failure before the first connection
 * is an error.
 */
async function keepForwarding(
  { signal, note }: Caller,
  { argv, env, access }: { argv: string[]; env: object; access: ClusterAccess },
  onListening: () => void,
): Promise<never> {
  for (let [hasListened, isListening] = [false, false]; ; await delay(RECONNECT_MS, undefined, { signal })) {
    const onLine = (line: string): void => {
      if (!line.startsWith('Forwarding from')) return;
      if (hasListened) note('The connection to Grafana is restored.');
      [hasListened, isListening] = [true, true];
      onListening();
    };
    const { stderr } = await withKubeconfig(access, (own) => exec(argv, { signal, onLine, env: { ...own, ...env } }));
    if (!hasListened) {
      throw new SlipwayError('forward-failed', 'kubectl could not forward a port to Grafana.', {
        evidence: lastLines(stderr, 3),
        fix: "Run `slipway status` to see whether Grafana's pod is running. A --port below 1024 needs root.",
      });
    }
    if (isListening) note(`The connection to Grafana was lost, and Slipway is reconnecting. ${lastLines(stderr, 1)}`);
    isListening = false;
  }
}
