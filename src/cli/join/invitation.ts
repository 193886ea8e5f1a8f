import { optionsInForce } from '../../distros/k3s/in-force.ts';
import { issueToken } from '../../distros/k3s/join/bootstrap-tokens.ts';
import { joinLine, serverUrl } from '../../distros/k3s/join/join-line.ts';
import { installedRole } from '../../distros/k3s/layout.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Kube } from '../../kube/client.ts';
import type { Target } from '../../target/target.ts';
import type { Session } from '../session.ts';
import { findTarget } from '../target/target.ts';

const DEFAULT_TTL_MS = 3_600_000;

export function isK3sServer({ local }: Target): boolean {
  return local?.distro.type === 'k3s' && installedRole() === 'server';
}

/** The address at which other machines reach this host's k3s server. */
export async function ownServerUrl({ settings }: Target): Promise<string> {
  const port = (await optionsInForce('server')).get('https-listen-port')?.at(-1);
  return serverUrl(String(settings.publicAddress ?? settings.nodeIp), port);
}

/** Makes a token, and shows the line that joins a worker with it. The line never reaches the log. */
export async function showJoinLine(session: Session, target: Target): Promise<void> {
  const { cluster, settings } = target;
  const [kube, server] = await Promise.all([cluster.kube(session.signal), ownServerUrl(target)]);
  const description = settings.tokenDescription ?? `slipway ${session.command}`;
  const request = { ttlMs: settings.ttl ?? DEFAULT_TTL_MS, description };
  const { id, token, expires } = await issueToken(kube, cluster.access, request);
  const command = joinLine(server, token, settings);
  session.revealed.join = { command, server, token, expires };

  session.say(`\nTo add a worker, run this on it before ${expires.replace('T', ' ').replace('Z', ' UTC')}:`);
  session.reveal(`  ${command}`);
  if (!settings.releaseUrl) session.say(`First copy Slipway (${process.execPath}) to /usr/local/bin there.`);
  if (settings.caFile) session.say(`First copy the CA file ${settings.caFile} to the same path there.`);
  session.say(`\`slipway token revoke ${id}\` ends that token early.\n\`slipway cluster-info\` makes another.`);
}

/** The API of the k3s cluster that a command on tokens or nodes is about. */
export async function k3sApi(session: Session): Promise<Kube> {
  session.readOnly();
  const target = await findTarget(session);
  if (target.local && !isK3sServer(target)) {
    throw new SlipwayError(
      'not-a-server',
      `\`slipway ${session.command}\` needs a k3s server, and this host is not one.`,
      {
        fix: "Run it on a server, or give --kubeconfig an administrator's file.",
      },
    );
  }
  return target.cluster.kube(session.signal);
}
