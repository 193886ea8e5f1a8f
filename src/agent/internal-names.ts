// PipeOps gives apps names such as db.shop.pipeops.internal, which CoreDNS must rewrite to the cluster's domain.

import { doneIf, type Step } from '../engine/plan.ts';
import { type Kube, unlessForbidden } from '../kube/client.ts';
import type { Cluster } from '../kube/cluster.ts';
import { CONFIG_MAPS, type ConfigMap, isOurs, OURS } from '../kube/objects.ts';

const ZONE = 'pipeops.internal';
const NAMESPACE = 'kube-system';
/** k3s rewrites its Corefile at each start, and that Corefile imports this ConfigMap. */
const CUSTOM = { name: 'coredns-custom', key: 'slipway.override', imported: 'import /etc/coredns/custom/*.override' };
const MARK = '# Added by Slipway';
const OUR_LINES = new RegExp(`^.*${MARK}\\n`, 'gm');
/** The line of a Corefile that names the cluster's domain. */
const KUBERNETES_LINE = /^([ \t]*)kubernetes[ \t]+([\w.-]+?)\.?[ \t\n]/m;

function rules(domain: string, indent = ''): string {
  const suffixes = [
    [`svc.${ZONE}`, `svc.${domain}`],
    [`pod.${ZONE}`, `pod.${domain}`],
    [ZONE, `svc.${domain}`],
  ];
  return suffixes
    .map(([from, to]) => `${indent}rewrite stop name suffix .${from}. .${to}. answer auto ${MARK}\n`)
    .join('');
}

async function readCoreDns(kube: Kube): Promise<{ main?: ConfigMap; custom?: ConfigMap; corefile: string }> {
  const [main, custom] = await Promise.all(
    ['coredns', CUSTOM.name].map((name) => kube.get(CONFIG_MAPS, name, NAMESPACE)),
  );
  return { main, custom, corefile: main?.data?.Corefile ?? '' };
}

export function internalNamesStep(cluster: Cluster): Step {
  return {
    id: 'agent.names',
    title: `Configure CoreDNS to resolve *.${ZONE}`,
    async inspect({ signal }) {
      const { custom, corefile } = await readCoreDns(await cluster.kube(signal));
      if (!KUBERNETES_LINE.test(corefile)) return { skip: 'the cluster has no CoreDNS ConfigMap' };
      return doneIf([corefile, ...Object.values(custom?.data ?? {})].some((text) => text.includes(ZONE)));
    },
    async apply({ signal }) {
      const kube = await cluster.kube(signal);
      const { main, custom, corefile } = await readCoreDns(kube);
      const [line, indent, domain] = KUBERNETES_LINE.exec(corefile) ?? [];
      if (!main || !line || !domain) return;
      const data = { [CUSTOM.key]: rules(domain) };
      if (!corefile.includes(CUSTOM.imported)) {
        const Corefile = corefile.replace(KUBERNETES_LINE, `${rules(domain, indent)}${line}`);
        await kube.replace({ ...main, data: { ...main.data, Corefile } });
      } else if (custom) await kube.patch(custom, { data });
      else
        await kube.create({
          ...CONFIG_MAPS,
          metadata: { name: CUSTOM.name, namespace: NAMESPACE, labels: OURS },
          data,
        });
    },
  };
}

export async function hasInternalNames(kube: Kube): Promise<boolean> {
  const { custom, corefile } = (await unlessForbidden(readCoreDns(kube))) ?? {};
  return !!(corefile?.includes(MARK) || custom?.data?.[CUSTOM.key]);
}

/** Removes Slipway's own rules, and keeps all other rules. */
export async function removeInternalNames(kube: Kube): Promise<void> {
  const { main, custom, corefile } = await readCoreDns(kube);
  if (main && corefile.includes(MARK))
    await kube.replace({ ...main, data: { ...main.data, Corefile: corefile.replace(OUR_LINES, '') } });
  if (!custom?.data?.[CUSTOM.key]) return;
  if (isOurs(custom) && Object.keys(custom.data).length === 1) await kube.remove(custom);
  else await kube.patch(custom, { data: { [CUSTOM.key]: null } });
}
