import { isDeepStrictEqual } from 'node:util';
import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf } from '../../../engine/step.ts';
import { FIELD_MANAGER } from '../../../kube/client.ts';
import { describe, type KubeObject } from '../../../kube/objects.ts';
import { unreadyWorkloads, waitForWorkloads } from '../../../kube/rollout.ts';
import { type AppStep, nameOfStep, type StepName } from '../app.ts';

export interface PatchSpec extends StepName {
  target: KubeObject;
  patch: object;
  /** Custom resources take only `merge`. */
  type?: 'strategic' | 'merge';
  /** Skip it, and do not fail, when the target is absent. */
  optional?: boolean;
}

/** Patches an object that the app does not own, and waits for its rollout. An uninstall does not take it back. */
export function patch(spec: PatchSpec): AppStep {
  const { target, type = 'strategic' } = spec;
  const essence = ({ metadata: { labels, annotations }, status: _status, ...fields }: KubeObject): unknown => [
    fields,
    labels,
    annotations,
  ];
  return {
    ...nameOfStep(spec),
    async inspect({ kube }) {
      const live = await kube.read(target);
      if (!live && spec.optional) return { skip: `${describe(target)} does not exist` };
      if (!live) {
        throw new SlipwayError('patch-target-missing', `${describe(target)} cannot be patched: it does not exist.`, {
          fix: 'Install what provides it, then run the same command.',
        });
      }
      const wouldBe = await kube.request<KubeObject>({
        method: 'PATCH',
        path: (await kube.pathOf(target, target.metadata.namespace, target.metadata.name)) ?? '',
        query: { dryRun: 'All', fieldManager: FIELD_MANAGER, fieldValidation: 'Strict' },
        contentType: `application/${type === 'strategic' ? 'strategic-merge' : 'merge'}-patch+json`,
        body: spec.patch,
      });
      if (!isDeepStrictEqual(essence(wouldBe), essence(live))) return 'needed';
      return doneIf((await unreadyWorkloads(kube, [live])).length === 0);
    },
    async apply(context) {
      await waitForWorkloads(context.kube, [await context.kube.patch(target, spec.patch, type)], context);
    },
  };
}
