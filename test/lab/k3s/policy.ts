import { scriptLayer, source } from '../build/cache.ts';
import type { VmOptions } from '../vm/index.ts';
import { vmLayers } from '../vm/layers.ts';

const packages = ['selinux-policy-default', 'policycoreutils', 'selinux-utils'];

/** A VM that boots permissive, with a stand-in for k3s's policy. That is built here, as it takes minutes in the VM. */
export async function withSelinux(): Promise<VmOptions> {
  const layers = (await vmLayers(packages)).join(':');
  const policy = await scriptLayer('k3s-policy', 'k3s/policy.sh', [layers, await source('k3s/policy.cil')]);
  return { packages, kernelArguments: ['security=selinux'], copies: { '/etc/selinux': policy } };
}
