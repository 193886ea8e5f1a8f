import { SlipwayError } from '../../../engine/errors.ts';

/** What a joining server logs when the first one keeps its data in SQLite. Nothing that is safe to ask shows it. */
export function singleServerFault(log: string): SlipwayError | undefined {
  const evidence = log.split('\n').findLast((line) => /etcd disabled|server-bootstrap: 400/.test(line));
  if (!evidence) return undefined;
  return new SlipwayError('join-not-etcd', 'The cluster does not run etcd, so it can have only one server.', {
    evidence,
    fix: 'Run `slipway install --cluster-init` on that server, which keeps its data, then run the same command here.',
  });
}
