import { isDeepStrictEqual } from 'node:util';
import { recorded } from '../apps/framework/record.ts';
import type { Step, StepContext } from '../engine/step.ts';
import { mergeValues, type Values, valueAt } from '../engine/values.ts';
import { ensureNamespace, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { releaseStep, type StepName } from '../kube/helm/install.ts';
import { findRelease, type Release } from '../kube/helm/release.ts';
import { removeReleaseStep } from '../kube/helm/remove.ts';
import { named } from '../kube/objects.ts';
import { CERTIFICATES, SERVICES } from '../kube/resources.ts';
import type { Settings } from '../settings/table.ts';
import { type Addon, releaseOf } from './addon.ts';
import { STACK } from './monitoring/names.ts';
import { ensureGrafanaPassword, hasGrafanaPassword, rescueGrafanaPassword } from './monitoring/password.ts';
import { capacityOf, chooseSize } from './monitoring/sizes.ts';
import { makeWayForLoki, storageProfile } from './monitoring/storage.ts';
import { rivalOf } from './survey.ts';
import { rememberedValues, rememberValues } from './users-values.ts';

/** node-exporter reads the host, which a cluster that enforces Pod Security forbids unless the namespace says so. */
const MONITORING_LABELS = { 'pod-security.kubernetes.io/enforce': 'privileged' };

/** Installs one component, unless someone else's is there. `given` replaces the user's values that are remembered. */
export function componentStep(component: Addon, cluster: Cluster, settings: Settings, given?: Values): Step {
  const { name, title } = component;
  const namespace = component.namespace(settings);
  const isMonitoring = component.setting === 'monitoring';

  // Sized from the nodes and not the host, since only they are the same from every machine.
  const wanted = async ({ signal }: StepContext): Promise<Release> => {
    const kube = await cluster.kube(signal);
    const usersValues = given ?? (await rememberedValues(kube, { name, namespace }));
    const size = chooseSize(settings, await capacityOf(kube));
    const storage = isMonitoring && (await storageProfile(kube, settings, size, usersValues));
    return releaseOf(component, { settings, offers: cluster.capabilities, size, ...storage }, usersValues);
  };
  const helm = releaseStep(wanted, { id: `component.${name}`, title: `Install ${title}` }, cluster, settings);

  const isPrepared = async (kube: Kube): Promise<boolean> => {
    if (name === STACK && !(await hasGrafanaPassword(kube, namespace))) return false;
    if (!given) return true;
    return isDeepStrictEqual(given, await rememberedValues(kube, { name, namespace }).catch(() => undefined));
  };
  return {
    ...helm,
    async inspect(context) {
      const kube = await cluster.kube(context.signal);
      const rival = await rivalOf(kube, component, settings);
      if (rival) return { skip: `${rival} is already there` };
      return (await isPrepared(kube)) ? helm.inspect(context) : 'needed';
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      await ensureNamespace(kube, namespace, isMonitoring ? MONITORING_LABELS : {});
      if (name === STACK) await ensureGrafanaPassword(kube, namespace);
      if (name === 'loki' && (await findRelease(kube, { name, namespace }))) {
        const values = mergeValues((await wanted(context)).values);
        await makeWayForLoki(kube, namespace, valueAt(values, 'singleBinary', 'persistence', 'enabled') !== false);
      }
      await helm.apply(context);
      // Only values that worked are remembered, so that a rerun without them goes back to the last that did.
      if (given) await rememberValues(kube, { name, namespace }, given);
    },
  };
}

/** Removes a component's release from one namespace. Its claims, Secrets and CRDs stay. */
export function removalStep(
  { name }: Addon,
  namespace: string,
  step: StepName,
  cluster: Cluster,
  settings: Settings,
  adopted = false,
): Step {
  const helm = removeReleaseStep({ name, namespace }, step, cluster, settings, { adopted });
  return {
    ...helm,
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      if (name === STACK && settings.keepData) await rescueGrafanaPassword(kube, namespace);
      await helm.apply(context);
      // The operator makes this Service itself, and nothing owns it.
      const leftOver = name === STACK ? [named(SERVICES, `${STACK}-kubelet`, 'kube-system')] : [];
      await removeAll(kube, leftOver);
    },
  };
}

/** The removal, during an install, of a component that is now off or belongs in another namespace. */
export function turnOffStep(component: Addon, namespace: string, cluster: Cluster, settings: Settings): Step {
  const keeping = component.setting === 'monitoring' ? ', keeping any volumes' : '';
  const id = `component.remove.${component.name}.${namespace}`;
  const title = `Remove ${component.title} from ${namespace}${keeping}`;
  const removal = removalStep(component, namespace, { id, title }, cluster, settings);
  return {
    ...removal,
    async inspect(context) {
      const state = await removal.inspect(context);
      if (state !== 'needed' || component.name !== 'cert-manager') return state;
      const app = recorded(await cluster.receipt(), 'app').find(
        (each) => each.state !== 'removed' && each.prerequisites.includes(component.name),
      );
      if (app) return { skip: `${app.name} needs it` };
      const [inUse] = await (await cluster.kube(context.signal)).list(CERTIFICATES);
      return inUse ? { skip: 'Certificates in the cluster still need it' } : state;
    },
  };
}
