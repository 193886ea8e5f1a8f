// Debian's Alertmanager and node-exporter, as images. Hosts have neither.
import { join } from 'node:path';
import { once, scriptLayer, source } from '../build/cache.ts';
import { baseLayer } from '../build/system.ts';
import { buildImage, treeLayer } from '../images/build.ts';
import { labSource } from '../paths.ts';
import { must } from '../process.ts';

const packages = once(async () =>
  scriptLayer('alerting', 'vm/packages.sh', [await baseLayer(), 'prometheus-alertmanager', 'prometheus-node-exporter']),
);

async function imageOf(name: string, paths: string[] = []) {
  const [root, base, program] = [await packages(), await baseLayer(), `/usr/bin/prometheus-${name}`];
  const layer = await treeLayer(name, [root, paths, await source('images/programs.sh')], async (tree) => {
    await must(['bash', join(labSource, 'images/programs.sh'), tree, base, join(root, program)]);
    for (const path of paths) await must(['sh', '-c', 'cd "$0" && cp -a --parents "$1" "$2"', root, path, tree]);
  });
  return buildImage({ name, layers: [layer], entrypoint: [program] });
}

/** Debian's build reads its templates from files. */
export const alertmanagerImage = () => imageOf('alertmanager', ['usr/share/prometheus/alertmanager']);
export const nodeExporterImage = () => imageOf('node-exporter');
