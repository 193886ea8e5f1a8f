import { type Finding, fail, pass } from '../../../engine/findings.ts';
import { which } from '../../../host/exec.ts';
import { isAllowed, type Kube, USE_ADMIN } from '../../../kube/client.ts';
import { findRelease } from '../../../kube/helm/release.ts';
import { CRDS, HELM_NAMESPACE, HELM_RELEASE } from '../../../kube/objects.ts';
import type { AppCheck, CheckContext } from '../app.ts';

/** Runs before anything is changed. A failure stops the run, unless the check is skipped with --skip-check. */
export function check(look: (context: CheckContext) => Promise<Finding | Finding[]>): AppCheck {
  return { findings: async (context) => [await look(context)].flat() };
}

/** Whether a CRD exists. A CRD that was left behind by an uninstalled Helm release does not count. */
export async function hasCrd(kube: Kube, name: string): Promise<boolean> {
  const crd = await kube.get(CRDS, name);
  if (!crd || crd.metadata.deletionTimestamp) return false;
  const { [HELM_RELEASE]: release, [HELM_NAMESPACE]: namespace } = crd.metadata.annotations ?? {};
  return !release || !namespace || !!(await findRelease(kube, { name: release, namespace }));
}

export function programFinding(
  program: string,
  fix = `Install ${program}, or put it on PATH.`,
  name = program,
): Finding {
  const id = `program.${name}`;
  return which(program) ? pass(id, `${program} is on PATH.`) : fail(id, `${program} is not on PATH.`, fix);
}

export const checkClusterAdmin: AppCheck = check(async ({ kube }) =>
  (await isAllowed(kube, { verb: 'create', group: 'apiextensions.k8s.io', resource: 'customresourcedefinitions' }))
    ? pass('rights', 'This user has RBAC permission to create CRDs.')
    : fail('rights', 'This user has no RBAC permission to create CRDs.', USE_ADMIN),
);
