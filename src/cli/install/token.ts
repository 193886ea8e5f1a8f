import type { RegistrationStatus } from '../../agent/registration.ts';
import { usageError } from '../../engine/errors.ts';
import { parseSetting } from '../../settings/overrides.ts';
import type { Target } from '../../target/target.ts';
import { startedUnderSudo } from '../elevate.ts';
import { askText, askUnseen } from '../prompts.ts';
import type { Session } from '../session.ts';

export const LOST_TO_SUDO = 'sudo drops the variables that were set before it';

/** The token that was given, else the one in force unless PipeOps refuses it, else one typed now. A dry run goes on without. */
export async function obtainToken(
  session: Session,
  { settings, previous, local }: Pick<Target, 'settings' | 'previous' | 'local'>,
  link: () => Promise<RegistrationStatus | undefined>,
): Promise<string | undefined> {
  const token = settings.token ?? previous.token;
  const mayAskAgain = token && !session.overrides.token && settings.agent && session.interactive && !settings.dryRun;
  const found = mayAskAgain ? await link() : undefined;
  if (found?.state === 'failed' && found.error.code === 'agent-token-refused') {
    session.note("PipeOps refused the agent's token at its last try.");
    const typed = await askUnseen('PipeOps token (Enter to try the same one)', session.signal, { mayBeEmpty: true });
    return typed?.trim() ? parseSetting('token', typed, 'The token') : token;
  }
  if (token || !settings.agent) return token;
  // A cluster that is only stopped still holds its token, which is read once it is up.
  if (local && local.state !== 'absent' && previous.agent) return undefined;
  if (settings.dryRun) return void session.warn('There is no PipeOps token yet: the install will need one.');
  if (!session.interactive) throw missingToken();
  if (!startedUnderSudo()) return askForToken(session);
  session.note(`There is no PIPEOPS_TOKEN here: ${LOST_TO_SUDO}. Check the settings that follow.`);
  const typed = await askForToken(session);
  if (!session.overrides.clusterName && !previous.clusterName) {
    const name = await askText(`The cluster's name in PipeOps (Enter for ${settings.clusterName})`, session.signal);
    if (name?.trim()) settings.clusterName = parseSetting('clusterName', name, "The cluster's name");
  }
  return typed;
}

async function askForToken({ signal }: Session): Promise<string | undefined> {
  return parseSetting('token', await askUnseen('PipeOps token', signal), 'The token');
}

function missingToken(): Error {
  return startedUnderSudo()
    ? usageError(
        'token-missing',
        `There is no PipeOps token, and no terminal to ask on. Slipway was started under sudo, and ${LOST_TO_SUDO}.`,
        'Leave sudo out (`curl … | bash`): Slipway becomes root by itself and keeps your settings. Or use `sudo -E`.',
      )
    : usageError(
        'token-missing',
        'There is no PipeOps token, and no terminal to ask on.',
        'Export PIPEOPS_TOKEN, or give --token-file. For a cluster without the agent, give --no-agent.',
      );
}
