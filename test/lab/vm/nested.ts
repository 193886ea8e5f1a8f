import { usedLayers } from '../build/cache.ts';
import { debianLayer } from '../build/system.ts';
import { buildLab, type Lab } from '../lab.ts';
import { cacheRoot, repoRoot } from '../paths.ts';
import { startVm } from './create.ts';

/** Boots a VM that has this checkout and the lab's layers, each at its own path, so that a lab can run inside it. */
export async function startVmForLab(lab: Lab, name: string) {
  await buildLab();
  // This large layer is used only to build the base layer, so an empty directory can replace it.
  const debian = await debianLayer();
  const paths = [repoRoot, ...usedLayers].filter(
    (path) => path !== debian && !path.startsWith(`${cacheRoot}/layers/vm-`),
  );
  const vm = await startVm(lab, name, {
    packages: ['debootstrap'],
    copies: Object.fromEntries(paths.map((path) => [path, path])),
  });
  await vm.must(['mkdir', debian]);
  return vm;
}
