import { boolean, oneOf, path, text } from '../parsers.ts';
import type { Setting } from '../setting.ts';

/** None of these is remembered as a setting: each app has a record of its own. */
export const APP_SETTINGS = {
  app: {
    help: 'Also install this app, by name or recipe file',
    parser: text,
    value: 'name|file',
    repeats: true,
    variables: ['SLIPWAY_APP'],
  },
  set: { help: "Set an app's input; an empty value forgets it", parser: String, value: 'name=value', repeats: true },
  values: { help: "A YAML file of an app's inputs", parser: path, value: 'file', repeats: true },
  withPrerequisites: { help: 'Install what an app needs and the cluster lacks', parser: boolean, default: false },
  adopt: { help: "Take over an app's objects that were applied by hand", parser: boolean, default: false },
  purge: { help: "Also delete the app's CRDs, data and inputs", parser: boolean, default: false },
  format: {
    help: 'What to print: manifests, flux or argocd',
    parser: oneOf(['manifests', 'flux', 'argocd'], { 'argo-cd': 'argocd', argo: 'argocd', yaml: 'manifests' }),
    value: 'format',
    default: 'manifests',
  },
} as const satisfies Record<string, Setting>;
