import { writeFile } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { SlipwayError } from '../../../engine/errors.ts';
import { secret } from '../../../engine/redact.ts';
import { commandFailed, exec } from '../../../host/exec.ts';
import { inScratchFolder } from '../../../host/files.ts';
import type { Kube } from '../../../kube/client.ts';
import { mergeKubeconfigs } from '../../../kube/kubeconfig.ts';
import { NODES, type Node } from '../../../kube/resources.ts';
import type { AppStepContext, CheckContext } from '../../framework/app.ts';
import { runCommand } from '../../framework/parts/exec.ts';
import { type Checkout, readCheckout } from './checkout.ts';
import type { NvkeValues } from './inputs.ts';
import { readStackConfig, type StackConfig } from './stack-config.ts';

/** The inputs of one install, with what their files say. */
export interface NvkeSite {
  values: NvkeValues;
  checkout: Checkout;
  stack: StackConfig;
  capiVersion: string;
}

export function siteOf(values: NvkeValues): NvkeSite {
  const checkout = readCheckout(values.checkout);
  return { values, checkout, stack: readStackConfig(values), capiVersion: values.capiVersion ?? checkout.capiVersion };
}

export const nvkectl = (): string => process.env.NVKECTL || 'nvkectl';

/** The only way in which the vendor's tools take credentials. */
export function environmentOf({ values, checkout, capiVersion }: NvkeSite): Record<string, string | undefined> {
  if (process.env.GITHUB_TOKEN) secret(process.env.GITHUB_TOKEN);
  return {
    NVKECTL_NICO_TOKEN: values.nicoToken,
    NVKECTL_NODE_USER: values.nodeUser,
    NVKECTL_NODE_PASSWORD: values.nodePassword,
    NVKECTL_DATABASE_PASSWORD: values.databasePassword,
    NVKECTL_SPIRE_CA_CERT_FILE: values.spireCaCert,
    NVKECTL_SPIRE_CA_KEY_FILE: values.spireCaKey,
    CAPI_VERSION: capiVersion,
    CONTROLLER_NAMESPACE: checkout.controller.namespace,
  };
}

/** Runs one of the vendor's tools from the checkout's root. */
export function runVendor(site: NvkeSite, argv: string[], context: AppStepContext): Promise<string> {
  return runCommand({ argv, env: environmentOf(site), cwd: site.values.checkout, tools: ['kubectl', 'helm'] }, context);
}

/** The vendor's tools take one kubeconfig and no context, so this gives only a file that by itself means the cluster. */
export async function kubeconfigOf({ cluster, kube }: Pick<CheckContext, 'cluster' | 'kube'>): Promise<string> {
  for (const file of cluster.access.files) {
    const alone = await mergeKubeconfigs([file]).catch(() => undefined);
    const isCurrent = alone?.currentContext === kube.connection.context;
    if (isCurrent && alone.getCurrentCluster()?.server.replace(/\/+$/, '') === kube.connection.server)
      return resolve(file);
  }
  throw new SlipwayError('nvke-kubeconfig', `No kubeconfig has ${kube.connection.context} as its current context.`, {
    fix: "NVKE's scripts take no context. Give --kubeconfig with the CLUSTER.kubeconfig that the bootstrap wrote.",
  });
}

/** Calls `work` with the flags that the check and the deploy share, and a private folder for more files. */
export function withSiteFlags<T>(
  site: NvkeSite,
  context: CheckContext,
  work: (flags: string[], folder: string) => Promise<T>,
): Promise<T> {
  const { sitespec, release } = site.values;
  return inScratchFolder(async (folder) => {
    const stackConfig = join(folder, 'stack-config.json');
    await writeFile(stackConfig, JSON.stringify(site.stack));
    const flags = ['--sitespec', sitespec, '--stack-config', stackConfig, '--kubeconfig', await kubeconfigOf(context)];
    return work([...flags, ...(release ? ['--release', release] : [])], folder);
  });
}

/** The cluster's name and management address, as the vendor's tool reads them from the site spec. */
export async function readSiteSpec(site: NvkeSite, signal: AbortSignal): Promise<{ name: string; address?: string }> {
  const argv = [nvkectl(), 'inspect', 'sitespec', site.values.sitespec];
  const result = await exec(argv, { env: environmentOf(site), signal });
  const read = (variable: string): string | undefined =>
    new RegExp(`^${variable}='(.+)'$`, 'm').exec(result.stdout)?.[1];
  const name = read('SITE_NAME');
  if (result.code !== 0 || !name) throw commandFailed(argv, result);
  return { name, address: read('SITE_VIP') };
}

export function internalAddress({ metadata, status }: Node): string {
  return status?.addresses?.find(({ type }) => type === 'InternalIP')?.address ?? metadata.name;
}

export async function nodeAddresses(kube: Kube): Promise<string[]> {
  return (await kube.list(NODES)).map(internalAddress);
}
