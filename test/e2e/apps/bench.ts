import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect } from 'vitest';
import { publishApps } from '../../lab/apps/publish.ts';
import { type Cluster, type Host, type Lab, type RunOptions, useLab } from '../../lab/index.ts';
import { repoRoot } from '../../lab/paths.ts';
import { changed, slipwayJson, succeed } from '../support/slipway.ts';

const REAL = join(repoRoot, '../shared/data/manifests');

export const NO_REAL_MANIFESTS = existsSync(REAL) ? undefined : "the vendors' real manifests are not at hand";
export const realManifest = (path: string) => readFileSync(join(REAL, path), 'utf8');

/** One cluster, and a host beside it whose users have its kubeconfig and nothing else. */
export function useBench() {
  let cluster: Cluster;
  let host: Host;
  const lab: Lab = useLab(async (lab) => {
    [cluster, host] = await Promise.all([lab.cluster(), lab.host('desk')]);
    for (const user of ['guest', 'dev']) {
      await host.write(`/home/${user}/.kube/config`, cluster.kubeconfigText, { user, mode: 0o600 });
    }
    await publishApps(lab, host);
  });
  const asGuest = (options?: RunOptions) => ({ user: 'guest', ...options });

  const bench = {
    lab,
    get host() {
      return host;
    },
    /** Arguments are split at spaces, unless they come as a list. */
    kubectl: (args: string | string[], input?: string) =>
      cluster.kubectl(typeof args === 'string' ? args.split(' ') : args, { input }),
    apply: (manifest: string) => bench.kubectl('apply --server-side --force-conflicts -f -', manifest),
    /** Undefined if there is no such object. */
    get: async (what: string) =>
      JSON.parse((await bench.kubectl(`get ${what} --ignore-not-found -o json`)) || 'null') ?? undefined,
    write: (name: string, text: string) => host.write(`/home/guest/${name}`, text, { user: 'guest' }),
    attempt: (args: string, options?: RunOptions) => slipwayJson(host, ['app', ...args.split(' ')], asGuest(options)),
    app: (args: string, options?: RunOptions) => succeed(host, ['app', ...args.split(' ')], asGuest(options)),
    async render(args: string, options?: RunOptions) {
      const { code, stdout, stderr } = await host.slipway(['app', 'render', ...args.split(' ')], asGuest(options));
      expect(code, stderr).toBe(0);
      return stdout;
    },

    /** The versions of what Slipway keeps in the cluster, of Helm's records and of the apps' objects. */
    async footprint() {
      const kinds = 'secrets,configmaps,serviceaccounts,clusterrolebindings,namespaces,customresourcedefinitions';
      const versions = '-o=jsonpath={range .items[*]}{.metadata.name} {.metadata.resourceVersion}{"\\n"}{end}';
      const generations = '-o=jsonpath={.items[*].metadata.generation}';
      return [
        await bench.kubectl(['get', kinds, '-A', versions]),
        await bench.kubectl(['get', 'deployments', '-A', generations]),
      ];
    },
    /** With no inputs given, it changes nothing in the cluster and writes no file. */
    async expectIdleRerun(app: string) {
      const files = () => host.must("find /home/guest -type f ! -name '*.lock' -printf '%p %T@\\n' | sort");
      const before = [await bench.footprint(), await files()];
      const rerun = await bench.app(`install ${app}`);
      expect(changed(rerun)).toEqual([]);
      expect([await bench.footprint(), await files()]).toEqual(before);
      return rerun;
    },
  };
  return bench;
}

export type Bench = ReturnType<typeof useBench>;

export const failed = ({ findings }) => findings.filter(({ level }) => level === 'fail').map(({ id }) => id);
export const finding = ({ findings }, id: string) => findings.find((each) => each.id === id);
export const containerOf = (workload) => workload.spec.template.spec.containers[0];
