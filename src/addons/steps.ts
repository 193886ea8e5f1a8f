import { isDeepStrictEqual } from 'node:util';
import type { Step, StepContext } from '../engine/step.ts';
import type { Values } from '../engine/values.ts';
import { ensureNamespace, removeAll } from '../kube/apply.ts';
import type { Kube } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { releaseStep, type StepName } from '../kube/helm/install.ts';
import type { Release } from '../kube/helm/release.ts';
import { removeReleaseStep } from '../kube/helm/remove.ts';
import type { Settings } from '../settings/table.ts';
import { type Addon, addonRelease, findExistingInstall, whyStillNeeded } from './addon.ts';
import { chooseSize, readCapacity } from './monitoring/sizes.ts';
import { rememberedValues, rememberValues } from './users-values.ts';

/** Installs one add-on, unless someone else's is there. `given` replaces the user's values that are remembered. */
export function installAddonStep(addon: Addon, cluster: Cluster, settings: Settings, given?: Values): Step {
  const { name, title } = addon;
  const namespace = addon.namespace(settings);

  // Sized from the nodes and not the host, since only they are the same from every machine.
  const wanted = async ({ signal }: StepContext): Promise<Release> => {
    const kube = await cluster.kube(signal);
    const usersValues = given ?? (await rememberedValues(kube, { name, namespace }));
    const context = { settings, offers: cluster.capabilities, size: chooseSize(settings, await readCapacity(kube)) };
    return addonRelease(addon, { ...context, ...(await addon.readStorage?.(kube, context, usersValues)) }, usersValues);
  };
  const helm = releaseStep(wanted, { id: `component.${name}`, title: `Install ${title}` }, cluster, settings);
  const isPrepared = async (kube: Kube): Promise<boolean> => {
    if ((await addon.isPrepared?.(kube, namespace)) === false) return false;
    return !given || isDeepStrictEqual(given, await rememberedValues(kube, { name, namespace }).catch(() => undefined));
  };

  return {
    ...helm,
    async inspect(context) {
      const kube = await cluster.kube(context.signal);
      const existing = await findExistingInstall(kube, addon, settings);
      if (existing) return { skip: `${existing.description} is already there` };
      return (await isPrepared(kube)) ? helm.inspect(context) : 'needed';
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      await ensureNamespace(kube, namespace, addon.namespaceLabels);
      await addon.prepare?.(kube, await wanted(context));
      await helm.apply(context);
      // Only values that worked are remembered, so that a rerun without them goes back to the last that did.
      if (given) await rememberValues(kube, { name, namespace }, given);
    },
  };
}

/** Removes an add-on's release from one namespace, unless it is still needed. Its claims, Secrets and CRDs stay. */
export function removeAddonStep(
  addon: Addon,
  namespace: string,
  step: StepName,
  cluster: Cluster,
  settings: Settings,
  adopted = false,
): Step {
  const helm = removeReleaseStep({ name: addon.name, namespace }, step, cluster, settings, { adopted });
  return {
    ...helm,
    async inspect(context) {
      const state = await helm.inspect(context);
      const reason = state === 'needed' && addon.usedBy && (await whyStillNeeded(addon, cluster, context.signal));
      return reason ? { skip: reason } : state;
    },
    async apply(context) {
      const kube = await cluster.kube(context.signal);
      if (settings.keepData) await addon.saveData?.(kube, namespace);
      await helm.apply(context);
      await removeAll(kube, addon.leftBehind ?? []);
    },
  };
}
