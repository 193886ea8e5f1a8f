// Detects why a workload gets no pod, or a pod gets no volume, and when further waiting is useless.

import { SlipwayError } from '../engine/errors.ts';
import { dryRunAdmission, podOf, refuserIn } from './admission.ts';
import { type Kube, unlessForbidden } from './client.ts';
import { CLAIMS, type Claim, describe, isDefaultClass, type KubeObject, type Pod, STORAGE_CLASSES } from './objects.ts';
import { listEvents } from './pod-trouble.ts';

const REFUSED_MS = 10_000;
/** A webhook may be starting, old pods may soon release a quota, and a new cluster gets its StorageClass late. */
const MAY_PASS_MS = 60_000;
const CLASSLESS_MS = 30_000;
const CONFIRM_EVERY_MS = 5_000;

/** Each method throws when the problem that it finds has lasted too long to be temporary. */
export class WorkloadWatcher {
  private readonly firstSeen = new Map<string | undefined, number>();
  private readonly lastAsked = new Map<string | undefined, number>();

  constructor(private readonly kube: Kube) {}

  /** A controller's error may be older than the fix for its cause, so a dry run confirms it with the API server. */
  async judgeRefusal(workload: KubeObject, complaint: string, hasPods: boolean): Promise<void> {
    const by = refuserIn(complaint);
    if (!by) return;
    const lastedMs = this.lasted(workload);
    if (lastedMs < REFUSED_MS || !this.isTimeToAsk(workload)) return;
    const isOfClaim = /persistentvolumeclaims "/.test(complaint);
    for (const object of isOfClaim ? claimsOf(workload) : [podOf(workload)]) {
      const refusal = await dryRunAdmission(this.kube, object);
      // A different kind of rejection may apply only to a pod without a controller.
      if (refusal?.by !== by) continue;
      if (lastedMs < MAY_PASS_MS && (hasPods || by === 'dead-webhook')) continue;
      throw new SlipwayError('pod-refused', `The cluster does not allow the pods of ${describe(workload)}.`, {
        evidence: complaint,
        fix: 'Fix the quota, policy or webhook that is named above, then run the same command.',
      });
    }
  }

  /** Says which PVC prevents a pod from being scheduled. */
  async unboundClaim(pod: Pod): Promise<string | undefined> {
    if (pod.spec?.nodeName) return undefined;
    for (const { persistentVolumeClaim } of pod.spec?.volumes ?? []) {
      const name = persistentVolumeClaim?.claimName;
      const claim = name ? await this.kube.get(CLAIMS, name, pod.metadata.namespace) : undefined;
      if (claim?.status?.phase !== 'Pending') continue;
      const event = (await listEvents(this.kube, claim)).at(-1);
      // Such a PVC is waiting for its pod, so the cause is the pod's own problem.
      if (event?.reason === 'WaitForFirstConsumer' || event?.reason === 'WaitForPodScheduled') continue;
      if (this.lasted(claim) > CLASSLESS_MS && this.isTimeToAsk(claim)) await this.requireClass(claim, event?.message);
      return `PVC ${name} is not bound${event ? ` (${event.message})` : ''}`;
    }
    return undefined;
  }

  private async requireClass(claim: Claim, evidence: string | undefined): Promise<void> {
    const { storageClassName: wanted, volumeName } = claim.spec ?? {};
    const classes = volumeName ? undefined : await unlessForbidden(this.kube.list(STORAGE_CLASSES));
    if (!classes || classes.some((each) => (wanted ? each.metadata.name === wanted : isDefaultClass(each)))) return;
    const what = wanted ? `storage class ${wanted}` : 'default storage class';
    throw new SlipwayError('claim-unbound', `${describe(claim)} cannot be bound, because the cluster has no ${what}.`, {
      evidence,
      fix: `Create a ${what}, or a PersistentVolume that matches the PVC, then run the same command.`,
    });
  }

  private lasted({ metadata: { uid } }: KubeObject): number {
    const since = this.firstSeen.get(uid) ?? Date.now();
    this.firstSeen.set(uid, since);
    return Date.now() - since;
  }

  private isTimeToAsk({ metadata: { uid } }: KubeObject): boolean {
    if (Date.now() - (this.lastAsked.get(uid) ?? 0) < CONFIRM_EVERY_MS) return false;
    this.lastAsked.set(uid, Date.now());
    return true;
  }
}

function claimsOf({ metadata: { namespace }, spec }: KubeObject): KubeObject[] {
  return ((spec as { volumeClaimTemplates?: KubeObject[] }).volumeClaimTemplates ?? []).map((template) => ({
    ...CLAIMS,
    metadata: { name: `${template.metadata.name}-dry-run`, namespace },
    spec: template.spec,
  }));
}
