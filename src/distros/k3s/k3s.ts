import { run } from '../../host/exec.ts';
import type { Distro } from '../distro.ts';
import { ADMIN_KUBECONFIG, binary, installedRole } from './layout.ts';
import { nodeSteps } from './node-steps.ts';
import { isOurK3s } from './ownership.ts';
import { k3sQuirks } from './quirks.ts';
import { planRemoval } from './removal.ts';
import { serviceState } from './service.ts';
import { serverWatch } from './start-watch.ts';

export const k3s: Distro = {
  type: 'k3s',
  capabilities: { ingress: true, metricsServer: true, loadBalancer: true },
  kubeconfigPath: () => ADMIN_KUBECONFIG,

  async state(_site, signal) {
    const role = installedRole();
    if (!role) return 'absent';
    return (await serviceState(role, signal)).active ? 'running' : 'stopped';
  },

  isOurs: isOurK3s,

  create: (site) => nodeSteps(site, { role: 'server', ...k3sQuirks(site.facts, site.settings, 'server') }),

  startWatch: serverWatch,

  async importImage(_site, archive, { signal }) {
    await run([binary(), 'ctr', '--namespace', 'k8s.io', 'images', 'import', archive], { signal });
  },

  remove: planRemoval,
};
