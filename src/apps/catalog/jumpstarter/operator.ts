import { fail, pass } from '../../../engine/findings.ts';
import { doneIf } from '../../../engine/step.ts';
import { valueAt } from '../../../engine/values.ts';
import { parseImage } from '../../../host/image-name.ts';
import type { Kube } from '../../../kube/client.ts';
import { type KubeObject, named } from '../../../kube/objects.ts';
import { type AppPart, type AppStep, apply, check, wait } from '../../framework/index.ts';
import { APP_LABEL, entryOf, isOwned } from '../../framework/inventory.ts';
import type { Jumpstarter } from './inputs.ts';
import { imageOf } from './resource.ts';

const REPOSITORY = 'https://github.com/jumpstarter-dev/jumpstarter';
const PACKAGE = 'jumpstarter-operator';
const SUBSCRIPTIONS = { apiVersion: 'operators.coreos.com/v1alpha1', kind: 'Subscription' };
const VERSIONS = { ...SUBSCRIPTIONS, kind: 'ClusterServiceVersion' };

export function operatorParts(values: Jumpstarter): AppPart[] {
  return values.operator === 'olm' ? byOlm(values) : [byManifest(values)];
}

function byManifest(values: Jumpstarter): AppStep {
  const { version, manifest } = values;
  const released = imageOf('operator', values);
  // The installer of v0.8.1 would run `latest`.
  const images = { [parseImage(released).name]: values.operatorImage ?? released };
  const step = { id: 'operator', title: 'Install the Jumpstarter operator', images };
  if (manifest) return apply({ ...step, from: manifest.includes('://') ? { url: manifest } : manifest });
  return apply({
    ...step,
    from: { url: `${REPOSITORY}/releases/download/${version}/operator-installer.yaml`, pinned: true },
    inGit: { git: { repository: REPOSITORY, ref: version }, path: 'controller/deploy/operator/config/default', images },
  });
}

function byOlm({ olmNamespace, olmCatalog }: Jumpstarter): AppPart[] {
  const [sourceNamespace, source] = olmCatalog.split('/');
  const subscription = {
    ...named(SUBSCRIPTIONS, PACKAGE, olmNamespace),
    spec: { name: PACKAGE, channel: 'alpha', source, sourceNamespace, installPlanApproval: 'Automatic' },
  };
  return [
    check(async ({ kube }) =>
      (await kube.endpoint(SUBSCRIPTIONS))
        ? pass('olm', 'The cluster has OLM.')
        : fail('olm', 'The cluster has no Operator Lifecycle Manager.', 'Install it, or give --set operator=manifest.'),
    ),
    apply({ id: 'operator', title: 'Subscribe to the Jumpstarter operator', objects: [subscription] }),
    wait({
      id: 'olm',
      title: 'Wait until OLM has installed the operator',
      async until({ kube }) {
        const live = await kube.read(subscription);
        const version = await installedVersion(kube, live);
        if (valueAt(version, 'status', 'phase') === 'Succeeded') return undefined;
        const conditions = (valueAt(live, 'status', 'conditions') ?? []) as { status: string; message?: string }[];
        return {
          code: 'jumpstarter-olm',
          message: version ? `${version.metadata.name} has not succeeded` : 'OLM has made no ClusterServiceVersion',
          evidence:
            (valueAt(version, 'status', 'message') as string) ??
            conditions.find(({ status }) => status === 'True')?.message,
          fix: `Check that the catalog ${olmCatalog} offers ${PACKAGE}, and that ${olmNamespace} has an OperatorGroup.`,
        };
      },
    }),
  ];
}

/** The operator outlives its Subscription, and OLM may have upgraded it, so it is looked up only now. */
export function trackOlmOperator(namespace: string | undefined): AppStep {
  const id = 'olm-version';
  const find = async (kube: Kube, owner: string): Promise<KubeObject | undefined> => {
    const subscription = await kube.read(named(SUBSCRIPTIONS, PACKAGE, namespace));
    return subscription && isOwned(subscription, owner) ? installedVersion(kube, subscription) : undefined;
  };
  return {
    id,
    title: 'Find the operator that OLM installed',
    inspect: async ({ kube, record }) => doneIf(!(await find(kube, record.owner))),
    async apply({ kube, record }) {
      const version = await find(kube, record.owner);
      if (!version) return;
      // First in the order, so that it goes last: OLM would bring it back while the Subscription is there.
      await record.update({ parts: [...new Set([id, ...record.details.parts])] });
      await record.track([entryOf(id, version)]);
      await kube.patch(version, { metadata: { labels: { [APP_LABEL]: record.owner } } });
    },
  };
}

async function installedVersion(kube: Kube, subscription: KubeObject | undefined): Promise<KubeObject | undefined> {
  const name = valueAt(subscription, 'status', 'installedCSV');
  return typeof name === 'string' ? kube.read(named(VERSIONS, name, subscription?.metadata.namespace)) : undefined;
}
