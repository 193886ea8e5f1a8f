// Applies DATA/server/manifests at start and on change.
import { existsSync, readdirSync, readFileSync, rmSync } from 'node:fs';
import { basename, join } from 'node:path';
import { setTimeout as delay } from 'node:timers/promises';
import { parseAllDocuments, stringify } from 'yaml';
import { save } from './files.ts';
import { log } from './log.ts';
import { packagedManifests } from './packaged.ts';

async function pathOf(kube, { apiVersion, kind, metadata }) {
  const group = apiVersion === 'v1' ? '/api/v1' : `/apis/${apiVersion}`;
  const resource = (await kube.get(group)).resources.find((item) => item.kind === kind && !item.name.includes('/'));
  const scope = resource.namespaced ? `/namespaces/${metadata.namespace ?? 'default'}` : '';
  return `${group}${scope}/${resource.name}/${metadata.name}`;
}

async function applyFile(kube, content) {
  const objects = parseAllDocuments(content).map((document) => document.toJS());
  for (const object of objects.filter(Boolean)) await kube.apply(await pathOf(kube, object), object);
}

/** Resolves after the first pass, and continues to check for changes. */
export async function deployManifests({ kube, config, settings }) {
  const directory = join(config.data, 'server/manifests');
  for (const [name, objects] of Object.entries(packagedManifests(config, settings))) {
    const file = join(directory, `${name}.yaml`);
    if (settings.Disables[name]) {
      if (existsSync(file)) for (const object of objects) await kube.remove(await pathOf(kube, object));
      rmSync(file, { force: true });
    } else save(file, objects.map((object) => stringify(object, { aliasDuplicateObjects: false })).join('---\n'));
  }

  const applied = new Map();
  async function applyChanged(name) {
    const file = join(directory, name);
    if (existsSync(`${file}.skip`) || settings.Disables[basename(name).replace(/\.\w+$/, '')]) return;
    const content = readFileSync(file, 'utf8');
    if (applied.get(name) === content) return;
    await applyFile(kube, content);
    applied.set(name, content);
  }
  const pass = () => {
    const names = existsSync(directory) ? readdirSync(directory, { recursive: true }) : [];
    const report = (name) => (error) =>
      log.error(`Failed to process config: failed to process ${name}: ${error.message}`);
    return Promise.all(
      names.filter((name) => /\.(ya?ml|json)$/.test(name)).map((name) => applyChanged(name).catch(report(name))),
    );
  };
  await pass();
  (async () => {
    for (;;) await delay(2000).then(pass);
  })();
}
