import { usageError } from '../../engine/errors.ts';
import { places, SHELLS, valueFlags } from '../completion/model.ts';
import { SCRIPTS } from '../completion/scripts.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const [asked = ''] = session.operands;
  const shell = SHELLS.find((known) => known === asked.toLowerCase());
  if (!shell)
    throw usageError('bad-usage', `There is no completion for ${asked}.`, `Name one of ${SHELLS.join(', ')}.`);
  const script = SCRIPTS[shell](places(), valueFlags());
  session.result.script = script;
  session.say(script);
}
