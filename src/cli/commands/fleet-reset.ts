import { missedFindings, oneCluster } from '../../fleet/checks.ts';
import { Control } from '../../fleet/control.ts';
import type { FleetHost } from '../../fleet/file.ts';
import { primaryOf } from '../../fleet/plan.ts';
import { resetFleet, saverFindings } from '../../fleet/reset.ts';
import { survey as surveyFleet } from '../../fleet/run.ts';
import { requireFleetPassed, withFleet } from '../fleet/with-fleet.ts';
import { confirmRemoval, DRY_RUN_OVER } from '../legacy.ts';
import type { Session } from '../session.ts';

export function run(session: Session): Promise<void> {
  return withFleet(session, async (fleetRun) => {
    const { keepData, dryRun } = fleetRun.settings;
    const survey = await surveyFleet(fleetRun, () => ({}));
    const { reached, missed } = survey;
    const member = [primaryOf(reached) ?? [], reached].flat().find(({ report }) => report.cluster);
    const apiAnswers = (host: FleetHost): Promise<boolean> =>
      new Control(survey.remoteOf(host).ssh).nodes(session.signal).then(
        () => true,
        () => false,
      );
    const unsaved = keepData ? await saverFindings(fleetRun.fleet.hosts[0] as FleetHost, reached, apiAnswers) : [];
    session.signal.throwIfAborted();
    requireFleetPassed(session, [
      ...missedFindings(survey, true),
      ...(member ? oneCluster(reached, member) : []),
      ...unsaved,
    ]);
    for (const { host, error } of missed) fleetRun.failures.set(host.id, error);

    const ids = reached.filter(({ report }) => report.hasK3s).map(({ host }) => host.id);
    const data = ids.length > 0 ? ["every local volume on those hosts, and the agent's identity"] : [];
    await confirmRemoval(session, {
      goes: [...ids.map((id) => `k3s on ${id}, and all that runs on it`), ...(keepData ? [] : data)],
      stays: keepData ? data : [],
    });
    await resetFleet(fleetRun, survey);
    if (dryRun) return session.say(`\n${DRY_RUN_OVER}`);
    if (fleetRun.failures.size > 0) return;
    const kept = keepData ? ' The data is kept, and the next `slipway fleet apply` takes it up again.' : '';
    session.say(ids.length > 0 ? `\nRemoved.${kept}` : '\nNothing to remove.');
  });
}
