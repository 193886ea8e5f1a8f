import { listTokens, revokeToken } from '../../distros/k3s/join/bootstrap-tokens.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import { unwrap } from '../../settings/input.ts';
import { k3sApi } from '../join/invitation.ts';
import type { Session } from '../session.ts';

const SEE_LIST = 'See `slipway token list`.';

export async function run(session: Session): Promise<void> {
  // A whole token is taken too, since that is what people have at hand.
  const id = /^(?:k10\w*::)?([a-z0-9]{6})(?:\.\w*)?$/.exec(unwrap(session.operands[0] ?? '').toLowerCase())?.[1];
  if (!id) throw usageError('bad-usage', "A token's ID is six letters and digits.", SEE_LIST);
  const kube = await k3sApi(session);
  if (!(await listTokens(kube)).some((token) => token.id === id)) {
    throw new SlipwayError('token-unknown', `There is no join token ${id}: it may have expired already.`, {
      fix: SEE_LIST,
    });
  }
  await session.run([
    {
      id: 'token.revoke',
      title: `Revoke the join token ${id}`,
      inspect: async () => 'needed',
      apply: ({ signal }) => revokeToken(kube.until(signal), id),
    },
  ]);
  if (!session.settings.dryRun) session.say(`${id} admits no more workers. Those that joined with it stay.`);
}
