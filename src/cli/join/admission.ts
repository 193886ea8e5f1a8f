import { sharedServerOptions } from '../../distros/k3s/join/cluster-config.ts';
import { isEnrolled, ownCaHash, ownNode } from '../../distros/k3s/join/membership.ts';
import { type Probed, probeServer } from '../../distros/k3s/join/probe.ts';
import { reach, serverOrigin } from '../../distros/k3s/join/reach.ts';
import type { Admission } from '../../distros/k3s/join/steps.ts';
import { type JoinToken, parseJoinToken } from '../../distros/k3s/join/token.ts';
import { installedRole, JOIN_TOKEN_FILE, type Role } from '../../distros/k3s/layout.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import { readText } from '../../host/files.ts';
import { isRoot } from '../../host/paths.ts';
import type { Overrides } from '../../settings/overrides.ts';
import type { Settings } from '../../settings/table.ts';
import { startedUnderSudo } from '../elevate.ts';
import { LOST_TO_SUDO } from '../install/token.ts';
import { askUnseen } from '../prompts.ts';
import type { Session } from '../session.ts';

export interface Admitted extends Probed {
  server: string;
  /** Left out for a host that the cluster already has. */
  admission?: Admission;
}

/** Refuses what can be refused without root and without the network. */
export function requireJoinable({ overrides }: Session, role: Role): void {
  const installed = installedRole();
  if (installed && installed !== role) {
    throw new SlipwayError(
      'join-role-taken',
      `This host is already a k3s ${installed}, so it cannot join as a ${role}.`,
      {
        fix: 'Run this on the machine that is to join. To change this one, run `slipway uninstall --uninstall-k3s` first.',
      },
    );
  }
  if (overrides.server) serverOrigin(overrides.server);
  else if (!installed) throw missing('server to join (K3S_URL or --server)');
  if (overrides.joinToken) parseJoinToken(overrides.joinToken);
}

/** Finds out whether the cluster will take this host, changing nothing. One that it already has needs no token. */
export async function seekAdmission(
  session: Session,
  role: Role,
  settings: Settings,
  before: Overrides,
): Promise<Admitted> {
  const { signal } = session;
  if (!settings.server) throw missing('server to join (K3S_URL or --server)');
  const server = serverOrigin(settings.server);
  const isMember = !!installedRole() && (await isEnrolled(role, settings));
  if (isMember) await requireSameCluster(session, settings, before);
  const again = isMember && role === 'worker' && (await ownNode(role, settings, signal)) === 'absent';
  if (isMember && !again) return { server: before.server ?? server, findings: [] };

  const token = await obtainJoinToken(session, settings);
  const probed = await probeServer({ server, token, role, waived: settings.skipCheck }, signal);
  const options = role === 'server' && probed.config ? sharedServerOptions(probed.config) : {};
  return { ...probed, server, admission: { token: token.text, options, again } };
}

async function requireSameCluster(
  { overrides, signal }: Session,
  settings: Settings,
  before: Overrides,
): Promise<void> {
  const own = await ownCaHash(settings);
  const named =
    (overrides.joinToken && parseJoinToken(overrides.joinToken).caHash) ||
    (overrides.server &&
      overrides.server !== before.server &&
      (await reach(serverOrigin(overrides.server), signal)).ca.hash);
  if (!own || !named || named === own) return;
  throw new SlipwayError(
    'join-other-cluster',
    'This host already belongs to another cluster, or to one since rebuilt.',
    {
      evidence: before.server && `It joined ${before.server}`,
      fix: 'Leave that one first, with `slipway uninstall --uninstall-k3s` here, then run the same command.',
    },
  );
}

async function obtainJoinToken(session: Session, { joinToken }: Settings): Promise<JoinToken> {
  // A join that was cut short continues with the token that it had.
  const text = joinToken ?? (isRoot() ? await readText(JOIN_TOKEN_FILE) : undefined);
  if (text) return parseJoinToken(text);
  if (!session.interactive) throw missing('join token (K3S_TOKEN or --join-token-file)');
  return parseJoinToken(await askUnseen('Join token', session.signal));
}

function missing(what: string): SlipwayError {
  const fix = 'Run `slipway cluster-info` on the server, and paste the line that it prints.';
  return startedUnderSudo()
    ? usageError('join-incomplete', `There is no ${what}: ${LOST_TO_SUDO}.`, `${fix} Leave sudo out.`)
    : usageError('join-incomplete', `There is no ${what}.`, fix);
}
