import { once, scriptLayer } from '../build/cache.ts';
import { baseLayer, debianLayer } from '../build/system.ts';

async function withPackages(name: string, below: string[], packages: string[]) {
  return [await scriptLayer(name, 'vm/packages.sh', [below.join(':'), ...packages]), ...below];
}

const bootable = once(async () => {
  const base = await baseLayer();
  const system = await scriptLayer('vm-system', 'vm/system.sh', [base, await debianLayer()]);
  return withPackages('vm-kernel', [system, base], ['linux-image-cloud-amd64', 'initramfs-tools', 'udev']);
});

/** Returns the layers that a VM has instead of a host's base layer, topmost first. */
export async function vmLayers(packages: string[] = []) {
  return packages.length > 0 ? withPackages('vm-packages', await bootable(), packages) : bootable();
}
