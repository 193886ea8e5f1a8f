import { gunzipSync } from 'node:zlib';
import { expect } from 'vitest';
import type { Host } from '../../lab/index.ts';
import { changed, slipwayJson } from './slipway.ts';

export const NAMESPACE = 'pipeops-monitoring';
export const STACK = 'kube-prometheus-stack';
export const MONITORING = ['alloy', STACK, 'loki'];

/** The product's own defaults, which the lab otherwise turns off. */
export const DEFAULTS = {
  INSTALL_MONITORING: undefined,
  SLIPWAY_INGRESS: undefined,
  SLIPWAY_METRICS_SERVER: undefined,
  SLIPWAY_VPA: undefined,
  SLIPWAY_CERT_MANAGER: undefined,
};

/** Runs Slipway and kubectl on one host. `always` is added to every Slipway command. */
export function toolsOn(host: Host, always: string[] = []) {
  const kubectl = (...args: string[]) => host.kubectl(['-n', NAMESPACE, ...args]);
  const get = async (...args: string[]) => JSON.parse(await kubectl('get', ...args, '-o', 'json'));

  async function slipway(args: string[], env = {}) {
    const result = await slipwayJson(host, [...args, ...always], { env: { ...DEFAULTS, ...env } });
    const finding = (id: string) => result.findings.find((each) => each.id === id);
    return { ...result, changed: changed(result), finding };
  }

  return {
    kubectl,
    get,
    slipway,
    async install(args: string[] = [], env = {}) {
      const result = await slipway(['install', ...args], env);
      expect(result.code, result.stderr).toBe(0);
      return result;
    },
    /** The status of each release's newest revision. */
    async releases(namespace = NAMESPACE) {
      const { items } = await get('secrets', '-n', namespace, '-l', 'owner=helm');
      const labels = items.map(({ metadata }) => metadata.labels).sort((a, b) => a.version - b.version);
      return Object.fromEntries(labels.map(({ name, status }) => [name, status]));
    },
    async valuesOf(release: string) {
      const { items } = await get('secrets', '-l', `owner=helm,name=${release},status=deployed`);
      return JSON.parse(gunzipSync(Buffer.from(atob(items[0].data.release), 'base64')).toString()).config;
    },
    /** The flag that gives a release these values. */
    async values(release: string, content: object | string) {
      const path = `/root/${release} values.yaml`;
      await host.write(path, typeof content === 'string' ? content : JSON.stringify(content));
      return ['--component-values', `${release}=${path}`];
    },
    claims: async () =>
      Object.fromEntries((await get('pvc')).items.map(({ metadata }) => [metadata.name, metadata.uid])),
  };
}
