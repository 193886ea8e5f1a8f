import * as z from 'zod';

export const RECIPE_FORMAT = 1;

const name = z
  .string()
  .regex(/^[a-z]([a-z0-9-]{0,38}[a-z0-9])?$/, 'must be up to 40 lower-case letters, digits and inner hyphens');
const inputName = z.string().regex(/^[a-zA-Z][\w-]*$/, 'must be letters, digits, hyphens and underscores');
const variable = z.string().regex(/^[A-Za-z_]\w*$/, 'must be the name of an environment variable');
const text = z.string().min(1);
const scalar = z.union([z.string(), z.number(), z.boolean()]);
const map = z.record(z.string(), z.unknown());
const images = z.record(z.string(), text).describe('Maps an image name, with any tag, to the image that replaces it');
const object = z.looseObject({ apiVersion: text, kind: text, metadata: z.looseObject({ name: text }) });
const target = z.strictObject({ apiVersion: text, kind: text, name: text, namespace: text.optional() });

const INPUT_TYPES = ['text', 'lines', 'integer', 'boolean', 'url', 'dns-label', 'dns-name', 'image'] as const;

const input = z.strictObject({
  help: text.optional(),
  type: z.enum(INPUT_TYPES).optional().describe('The default is text'),
  choices: z.array(text).min(1).optional(),
  pattern: text.optional().describe('A regular expression that the whole value must match'),
  default: scalar.optional(),
  required: z.boolean().optional(),
  secret: z
    .boolean()
    .optional()
    .describe('Set only by environment variable, file or prompt, and stored only in a Secret'),
  variables: z
    .array(variable)
    .optional()
    .describe('Environment variables to read in addition to SLIPWAY_<RECIPE>_<INPUT>'),
});

const ACTIONS = {
  check: z
    .strictObject({ program: text.optional(), crd: text.optional() })
    .describe('Checks before any change that a command is on PATH, or that the cluster has a CRD'),
  apply: z
    .strictObject({
      objects: z.array(object).min(1).optional(),
      file: text.optional().describe('Relative to the recipe'),
      url: text.optional(),
      sha256: text.optional().describe('The checksum of the file at url, which is then verified and cached'),
      namespace: text
        .optional()
        .describe('Created if it is missing, and used for objects that do not specify a namespace'),
      images: images.optional(),
    })
    .describe('Applies objects, a file or a URL server-side, and waits for their workloads'),
  helm: z
    .strictObject({
      release: text,
      namespace: text,
      chart: text.describe('oci://HOST/PATH/NAME, https://REPOSITORY/NAME, or a path relative to the recipe'),
      version: text.optional(),
      values: map.optional(),
    })
    .describe('Installs or upgrades a Helm release'),
  kustomize: z
    .strictObject({
      path: text.describe('In the repository, or else relative to the recipe'),
      repository: text.optional(),
      ref: text.optional(),
      namespace: text.optional(),
      images: images.optional(),
      patches: z
        .array(
          z.strictObject({
            target: z.strictObject({ kind: text, name: text.optional() }),
            patch: z.union([map, z.array(map)]),
          }),
        )
        .optional(),
    })
    .describe('Applies what kubectl kustomize builds'),
  patch: z
    .strictObject({
      target,
      patch: map,
      type: z.enum(['strategic', 'merge']).optional(),
      optional: z.boolean().optional(),
    })
    .describe('Patches an object that something else owns'),
  wait: z
    .strictObject({
      rollout: target.optional(),
      condition: target.extend({ type: text }).optional(),
      field: target.extend({ path: text, equals: scalar }).optional(),
      log: z.strictObject({ namespace: text, selector: text, text }).optional(),
    })
    .describe('Waits for a rollout, a condition, the value of a field, or a text in a log'),
  http: z
    .strictObject({
      url: text,
      method: z.enum(['GET', 'POST', 'PUT', 'PATCH', 'DELETE']).optional(),
      headers: z.record(z.string(), scalar).optional(),
      body: z.unknown().optional().describe('Sent as JSON'),
      expect: z
        .strictObject({ status: z.int(), text, json: z.record(z.string(), scalar) })
        .partial()
        .optional(),
      capture: z
        .record(inputName, text)
        .optional()
        .describe('Inputs to fill, each with its dotted path in the JSON response'),
    })
    .describe('Probes a URL until it responds as expected, or makes one call'),
  exec: z
    .strictObject({
      command: z
        .array(z.union([z.string(), z.int()]))
        .min(1)
        .describe('The command and its arguments, which are run without a shell'),
      env: z.record(variable, scalar).optional(),
      input: text.optional(),
      expect: text.optional().describe('Text that its standard output must contain'),
      tools: z
        .array(z.enum(['kubectl', 'helm']))
        .optional()
        .describe('Tools to add to PATH, which are downloaded if missing'),
    })
    .describe("Runs a command in the recipe's directory, after the user has confirmed"),
};

const step = z.strictObject({
  id: name.optional().describe('A stable id, which does not change when steps are added before this one'),
  title: text.optional(),
  when: z
    .union([inputName, z.record(inputName, scalar)])
    .optional()
    .describe('An input that must be set and not false, or inputs with the values that they must have'),
  timeout: z.union([text, z.int()]).optional().describe('Such as 90s or 10m'),
  hint: text.optional().describe('What the user should do if it fails'),
  ...z.object(ACTIONS).partial().shape,
});

export const RECIPE = z
  .strictObject({
    $schema: text.optional(),
    format: z.literal(RECIPE_FORMAT).optional(),
    name,
    summary: text.optional(),
    inputs: z.record(inputName, input).optional(),
    prerequisites: z.array(z.enum(['cert-manager', 'argo-cd', 'inference-pool'])).optional(),
    steps: z.array(step).min(1).describe('Each has one of check, apply, helm, kustomize, patch, wait, http and exec'),
    notes: z.array(text).optional().describe('Shown after an install'),
  })
  .meta({ title: 'Slipway recipe' });

export type Recipe = z.infer<typeof RECIPE>;
export type RecipeStep = z.infer<typeof step>;
export type RecipeInput = z.infer<typeof input>;
type ActionKind = keyof typeof ACTIONS;

export const ACTION_KINDS = Object.keys(ACTIONS) as ActionKind[];

/** The content of docs/apps/recipe.schema.json. */
export function jsonSchema(): object {
  return z.toJSONSchema(RECIPE, { io: 'input', target: 'draft-7' });
}
