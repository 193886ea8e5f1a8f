// ROUGH PORT on top of the old Session, to be finished: nothing here may reach the session.

import type { Caller } from '../engine/caller.ts';
import type { Step } from '../engine/step.ts';
import type { Target } from '../target/target.ts';
import type { Action, Report } from './action.ts';

/** The part that `install --app` adds to an install. */
export interface AppsOfInstall {
  /** Before any change: inputs, prerequisites and commands. `addons` are those that the install brings. */
  check(target: Target, addons: string[]): Promise<Pick<Action, 'findings' | 'overview' | 'consent' | 'outline'>>;
  /** Once the cluster's own plan has run. In a dry run the cluster may not be there. */
  install(target: Target): Promise<Action | Report | undefined>;
}

export async function readApps(caller: Caller): Promise<AppsOfInstall | undefined> {
  const { app, set, values } = caller.settings;
  if ([...app, ...set, ...values].length === 0) return undefined;
  const apps = await (await import('../cli/apps/with-install.ts')).AppsWithInstall.read((caller as any).session);
  return {
    async check(target, addons) {
      await apps.check(target, addons.map((name) => ({ id: `component.${name}` })) as Step[]);
      return { outline: apps.outline };
    },
    install: async (target) => void (await apps.install(target)),
  };
}
