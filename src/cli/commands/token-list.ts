import { listTokens } from '../../distros/k3s/join/bootstrap-tokens.ts';
import { k3sApi } from '../join/invitation.ts';
import { table } from '../output/text.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const tokens = await listTokens(await k3sApi(session));
  session.result.tokens = tokens;
  const rows = tokens.map(({ id, expires, description }) => [id, expires ?? 'never', description ?? '']);
  session.say(rows.length > 0 ? table([['ID', 'EXPIRES', 'DESCRIPTION'], ...rows], '') : 'There are no join tokens.');
}
