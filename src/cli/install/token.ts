import { usageError } from '../../engine/errors.ts';
import { parseSetting } from '../../settings/given.ts';
import { startedUnderSudo } from '../elevate.ts';
import { askUnseen } from '../prompts.ts';
import type { Session } from '../session.ts';
import type { Target } from '../target/target.ts';

export const LOST_TO_SUDO = 'sudo drops the variables that were set before it';

/** The token that was given, else the one in the cluster, else one typed now. A dry run goes on without. */
export async function obtainToken(
  session: Session,
  { settings, before, local }: Pick<Target, 'settings' | 'before' | 'local'>,
): Promise<string | undefined> {
  const token = settings.token ?? before.token;
  if (token || !settings.agent) return token;
  // A cluster that is only stopped still holds its token, which is read once it is up.
  if (local && local.state !== 'absent' && before.agent) return undefined;
  if (settings.dryRun) return void session.warn('There is no PipeOps token yet: the install will need one.');
  if (!session.interactive) throw missingToken();
  if (startedUnderSudo())
    session.note(`There is no PIPEOPS_TOKEN here: ${LOST_TO_SUDO}. Check the settings that follow.`);
  return parseSetting('token', await askUnseen('PipeOps token', session.signal), 'The token');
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
