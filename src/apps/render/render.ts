import type { Activity } from '../../engine/plan.ts';
import type { Values } from '../../engine/values.ts';
import { yamlText } from '../../engine/yaml.ts';
import { BUILT_IN, describe, type KubeObject, NAMESPACES } from '../../kube/objects.ts';
import type { Settings } from '../../settings/table.ts';
import { type App, isStep } from '../framework/app.ts';
import { impliedNamespace, loadObjects, namespaceOf, type ObjectSource } from '../framework/sources.ts';
import { ARGO_CD, FLUX, type GitOpsTool, notRenderable, type Rendered } from './gitops.ts';
import { noteForSecret, referenceIn, valuesToRender, withoutConfidential } from './references.ts';

const TOOLS = { manifests: undefined, flux: FLUX, argocd: ARGO_CD };

/** Renders the objects that an install would create, in order, without a cluster and without secrets. */
export async function renderApp(app: App, given: Values, settings: Settings, activity: Activity): Promise<Rendered> {
  const tool = TOOLS[settings.format];
  const { open, notes: cautions } = withoutConfidential(app, given, !!tool);
  const values = await valuesToRender(app, { ...app.assume?.(settings.format), ...open });
  const sources = app
    .parts(values, 'render')
    .filter(isStep)
    .flatMap(({ id, title, source }) => {
      if (source) return source === 'nothing' ? [] : [{ id, source }];
      const fix = `Use \`slipway app install ${app.recipe ?? app.name}\`.`;
      throw notRenderable(`${app.name} cannot be rendered: "${title}" is not a set of objects.`, fix);
    });

  const needed = app.prerequisites?.(values) ?? [];
  const whole: Rendered = { objects: [], notes: needed.map(({ title }) => `Install first: ${title}.`) };
  whole.notes.push(...cautions);
  let isFirstFollowed = true;
  for (const { id, source } of sources) {
    const followed = tool && follow(tool, isFirstFollowed ? app.name : `${app.name}-${id}`, source);
    if (followed) isFirstFollowed = false;
    const { objects, notes } = followed ?? (await writeOut(source, tool, settings, activity));
    const isNew = (object: KubeObject): boolean => !whole.objects.some((each) => describe(each) === describe(object));
    whole.objects.push(...objects.filter((object) => object.kind !== NAMESPACES.kind || isNew(object)));
    whole.notes.push(...notes);
  }
  if (sources.length > 1)
    whole.notes.push('The objects are in order: a later one may need the CRDs of an earlier one.');

  const leaking = whole.objects.find(referenceIn);
  if (leaking) {
    const message = `${describe(leaking)} would contain the secret input ${referenceIn(leaking)}.`;
    throw notRenderable(message, 'Change the object to read that value from a Secret.');
  }
  return whole;
}

export function toYaml({ objects, notes }: Rendered): string {
  const comments = notes.flatMap((note) => note.split(/[\r\n\u0085\u2028\u2029]+/)).map((line) => `# ${line}\n`);
  return comments.join('') + objects.map((object) => `---\n${yamlText(object)}`).join('');
}

/** Returns the GitOps tool's own objects for a source that the tool can fetch itself. */
function follow(tool: GitOpsTool, name: string, source: ObjectSource): Rendered | undefined {
  if (source.kind === 'helm') {
    const { repository } = source.release.chart;
    return repository ? tool.release(name, source.release, repository) : undefined;
  }
  const kustomization = source.kind === 'kustomize' ? source : source.kind === 'manifest' ? source.inGit : undefined;
  return kustomization?.git && tool.kustomization(name, { ...kustomization, git: kustomization.git });
}

async function writeOut(
  source: ObjectSource,
  tool: GitOpsTool | undefined,
  settings: Settings,
  activity: Activity,
): Promise<Rendered> {
  const namespace = namespaceOf(source);
  const listed = await loadObjects(source, settings, activity);
  const objects = [...impliedNamespace(source, listed), ...listed].map((object) => {
    const { apiVersion, kind, metadata } = object;
    // The API server ignores the namespace on any other cluster-scoped kind.
    const isClusterWide = BUILT_IN.get(`${apiVersion}/${kind}`)?.namespaced === false;
    const annotations = tool ? { ...metadata.annotations, ...tool.annotations } : metadata.annotations;
    return {
      ...object,
      metadata: { ...metadata, namespace: isClusterWide ? undefined : metadata.namespace || namespace, annotations },
    };
  });
  return {
    objects: objects.filter((object) => !noteForSecret(object)),
    notes: objects.flatMap((object) => noteForSecret(object) ?? []),
  };
}
