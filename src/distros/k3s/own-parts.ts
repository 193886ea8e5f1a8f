// Handles the cluster components that the user has disabled in k3s in order to install their own.

import { stat } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import { pathsIn, readText } from '../../host/files.ts';
import type { Kube } from '../../kube/client.ts';
import { isTrue, NODES, PODS, SERVICES } from '../../kube/objects.ts';
import type { Settings } from '../../settings/table.ts';
import { isDisabled, isOn, optionText, type SourcedOptions } from './in-force.ts';
import { ADMIN_KUBECONFIG } from './layout.ts';

const CNI_DIRECTORY = '/etc/cni/net.d';
const PACKAGED = /^(ccm|coredns|local-storage|rolebindings|runtimes|traefik)\.yaml$|^metrics-server$/;

export interface OwnPart {
  what: string;
  /** The option that makes the component necessary, and the file that sets it. */
  cause: string;
  /** Matches the text of a manifest that may install the component. */
  sign: RegExp;
  isThere(kube: Kube): Promise<boolean>;
}

/** A CNI plugin's pods use the host network, because there is no pod network yet. Its chart's installer must too. */
const BEFORE_NETWORK = /hostNetwork|bootstrap"?:/;

async function hasHostNetworkPod(kube: Kube): Promise<boolean> {
  return (await kube.list(PODS)).some(({ spec }) => (spec as { hostNetwork?: boolean } | undefined)?.hostNetwork);
}

export async function hasDnsService(kube: Kube): Promise<boolean> {
  return (await kube.list(SERVICES)).some(({ spec }) =>
    (spec as { ports?: { port: number }[] } | undefined)?.ports?.some(({ port }) => port === 53),
  );
}

export function ownParts(options: SourcedOptions): OwnPart[] {
  const cause = (name: string, value: string): string => {
    const items = options.get(name);
    return `${(items?.find((each) => each.value === value) ?? items?.at(-1))?.source} sets \`${name}: ${value}\``;
  };
  const network: OwnPart = {
    what: 'a network plugin',
    cause: cause('flannel-backend', 'none'),
    sign: BEFORE_NETWORK,
    isThere: async (kube) =>
      (await hasHostNetworkPod(kube)) ||
      (await kube.list(NODES)).some((node) => isTrue(node, 'Ready')) ||
      (await pathsIn(CNI_DIRECTORY)).some((path) => /\.(conf|conflist|json)$/.test(path)),
  };
  const proxy: OwnPart = {
    what: 'a replacement for kube-proxy',
    cause: cause('disable-kube-proxy', 'true'),
    sign: BEFORE_NETWORK,
    isThere: async (kube) =>
      (await hasHostNetworkPod(kube)) || (await kube.list(PODS)).some((pod) => isTrue(pod, 'Ready')),
  };
  const cloud: OwnPart = {
    what: 'a cloud controller',
    cause: cause('kubelet-arg', 'cloud-provider=external'),
    sign: /cloud|ccm/i,
    isThere: async (kube) =>
      (await kube.list(PODS)).some(({ metadata }) => /cloud|ccm/.test(metadata.name)) ||
      (await kube.list(NODES)).some(({ spec }) => (spec as { providerID?: string } | undefined)?.providerID),
  };
  const needsCloud =
    isOn(options, 'disable-cloud-controller') &&
    /cloud-provider=external/.test(optionText(options, 'kubelet-arg') ?? '');
  const dns = { what: 'a DNS server', cause: cause('disable', 'coredns'), sign: /dns/i, isThere: hasDnsService };
  return [
    ...(optionText(options, 'flannel-backend') === 'none' ? [network] : []),
    ...(isOn(options, 'disable-kube-proxy') ? [proxy] : []),
    ...(needsCloud ? [cloud] : []),
    ...(isDisabled(options, 'coredns') ? [dns] : []),
  ];
}

async function manifestTexts(directory: string): Promise<string[]> {
  const paths = (await pathsIn(directory)).filter((path) => !PACKAGED.test(basename(path)));
  const textsAt = async (path: string): Promise<string[]> =>
    (await stat(path).catch(() => undefined))?.isDirectory() ? manifestTexts(path) : [(await readText(path)) ?? ''];
  return (await Promise.all(paths.map(textsAt))).flat();
}

/** Fails at once if a wait could only time out. A component that is being installed is waited for as usual. */
export async function requireOwnParts(kube: Kube, options: SourcedOptions, { dataDir }: Settings): Promise<void> {
  const missing: OwnPart[] = [];
  for (const part of ownParts(options)) {
    if (await part.isThere(kube)) continue;
    if (!(await manifestTexts(join(dataDir, 'server/manifests'))).some((text) => part.sign.test(text)))
      missing.push(part);
  }
  if (missing.length === 0) return;
  const needs = missing.map(({ what }) => what).join(' and ');
  throw new SlipwayError('k3s-part-missing', `k3s is running, but you must install ${needs} before pods can work.`, {
    evidence: missing.map(({ cause }) => cause).join('\n'),
    fix: `Install that with kubectl or Helm (root's kubeconfig is ${ADMIN_KUBECONFIG}). The same command then continues from here.`,
  });
}
