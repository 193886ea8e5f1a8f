import { createHash } from 'node:crypto';
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { valueAt } from '../../../engine/values.ts';
import type { ReleaseName } from '../../../kube/helm/release.ts';
import { readYamlMap } from '../../../settings/yaml-file.ts';
import { badInput } from '../../framework/inputs.ts';

export const CHECK_SCRIPT = 'deploy/check-site.sh';
export const DEPLOY_SCRIPT = 'deploy/nvke-deploy.sh';
export const PATCH_SCRIPT = 'controller/hack/apply-capi-spiffe-exec-auth.sh';
export const DEPLOY_PATH = 'deploy/nico';
export const PROFILES = 'controller/profiles/example';
const ITEMS = `${DEPLOY_PATH}/nvke-deploy.yaml`;
const CONTROLLER_CHART = 'controller/deploy/charts/controller';
const PINS = 'make/tool-versions.mk';
const USUAL_CAPI = 'v1.13.6';

/** What a checkout installs. Names change from release to release, so they are read from it. */
export interface Checkout {
  /** The Helm release of each item that is one, in the order of the install. */
  releases: (ReleaseName & { item: string })[];
  controller: ReleaseName;
  database: ReleaseName;
  capiVersion: string;
}

export function readCheckout(folder: string): Checkout {
  const wrong = (problem: string): Error =>
    badInput(
      `${folder} is not an nvke checkout that Slipway knows: ${problem}.`,
      'Give its root with --set checkout=PATH.',
    );
  const needed = [CHECK_SCRIPT, DEPLOY_SCRIPT, PATCH_SCRIPT, ITEMS, `${CONTROLLER_CHART}/Chart.yaml`];
  const missing = needed.find((file) => !existsSync(join(folder, file)));
  if (missing) throw wrong(`it has no ${missing}`);

  const items = [readYamlMap(join(folder, ITEMS), 'deploy path').data.items ?? []].flat() as Record<string, string>[];
  const releases = items
    .filter(({ type }) => type === 'helm')
    .map(({ name: item = '' }) => {
      const { data } = readYamlMap(join(folder, DEPLOY_PATH, item, 'release.yaml'), 'release file');
      const name = String(valueAt(data, 'release', 'name') ?? item);
      return { item, name, namespace: String(valueAt(data, 'release', 'namespace') ?? name) };
    });
  const releaseOf = (wanted: string): ReleaseName => {
    const found = releases.find(({ item }) => item === wanted);
    if (!found) throw wrong(`${ITEMS} lists no Helm item ${wanted}`);
    return found;
  };
  const pins = existsSync(join(folder, PINS)) ? readFileSync(join(folder, PINS), 'utf8') : '';
  const capiVersion = /^CAPI_VERSION\s*\?=\s*(\S+)/m.exec(pins)?.[1] ?? USUAL_CAPI;
  return { releases, controller: releaseOf('controller'), database: releaseOf('postgresql'), capiVersion };
}

/** Changes when the checkout or one of the files would deploy something else. */
export function fingerprint(folder: string, files: (string | undefined)[]): string {
  const inCheckout = [DEPLOY_PATH, CONTROLLER_CHART].flatMap((tree) =>
    readdirSync(join(folder, tree), { recursive: true, encoding: 'utf8' })
      // The deploy script itself downloads the charts' dependencies.
      .filter((name) => !name.endsWith('.tgz'))
      .map((name) => join(folder, tree, name)),
  );
  const hash = createHash('sha256');
  for (const file of [...inCheckout.sort(), join(folder, DEPLOY_SCRIPT), join(folder, PINS), ...files]) {
    if (file && statSync(file, { throwIfNoEntry: false })?.isFile()) hash.update(file).update(readFileSync(file));
  }
  return hash.digest('hex');
}
