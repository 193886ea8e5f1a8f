import { scriptLayer, source } from '../build/cache.ts';
import type { VmOptions } from '../vm/index.ts';
import { vmLayers } from '../vm/layers.ts';

const packages = ['selinux-policy-default', 'policycoreutils', 'selinux-utils'];

/**
 * Options for a VM that boots in permissive mode, with a stand-in for k3s's SELinux policy. The policy is built on this
 * machine, because it takes minutes in the VM.
 */
export async function withSelinux(): Promise<VmOptions> {
  const layers = (await vmLayers(packages)).join(':');
  const policy = await scriptLayer('k3s-policy', 'k3s/policy.sh', [layers, await source('k3s/policy.cil')]);
  return { packages, kernelArguments: ['security=selinux'], copies: { '/etc/selinux': policy } };
}
