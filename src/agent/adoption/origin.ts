import { type Finding, warn } from '../../engine/findings.ts';
import { describe, isOurs, releaseOwning } from '../../kube/objects.ts';
import type { Deployment } from '../../kube/resources.ts';
import { revisionOf } from '../link.ts';

/** In the cluster's receipt, so that an uninstall knows whose the namespaces and the auto-installed releases are. */
export const ADOPTED = { kind: 'vendor-install', id: 'app', scope: 'app' } as const;

/** Slipway's chart bears Helm's label and not ours, but its pod has a revision. */
export function isForeign(deployment: Deployment): boolean {
  return !isOurs(deployment) && !revisionOf(deployment);
}

export function adoptionFinding(deployment: Deployment): Finding {
  const release = releaseOwning(deployment);
  const byHand = deployment.spec?.selector.matchLabels?.app ? "PipeOps' script" : "PipeOps' manifest";
  return warn(
    'agent.adopt',
    `${describe(deployment)}, from ${release ? `the Helm release ${release}` : byHand}, is taken over with its identity and settings. ` +
      `It is put back if the new agent does not register${release ? '; otherwise Helm forgets the release' : ''}.`,
  );
}
