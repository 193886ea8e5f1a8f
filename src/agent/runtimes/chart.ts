import { readdir, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/plan.ts';
import { isMap } from '../../engine/values.ts';
import { inScratchDirectory, makeDirectory } from '../../host/files.ts';
import { parseImage } from '../../host/image-name.ts';
import { applyAll, digestOf } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import type { Cluster } from '../../kube/cluster.ts';
import { installRelease } from '../../kube/helm/install.ts';
import { findDrift } from '../../kube/helm/manifest.ts';
import { type Chart, type InstalledRelease, manifestOf, type Release, valuesOf } from '../../kube/helm/release.ts';
import { CONFIG_MAPS, describe, type KubeObject, NAMESPACES, SECRETS } from '../../kube/objects.ts';
import type { Settings } from '../../settings/table.ts';
import type { PreviousSettings } from '../live.ts';
import {
  AGENT,
  AGENT_CONFIG,
  AGENT_PORT,
  type AgentSpec,
  agentObjects,
  agentVariables,
  CLUSTER_WIDE,
  imageToRun,
  podAnnotations,
} from '../manifests.ts';
import { SUPERVISOR, SUPERVISOR_SCRIPT, supervision } from '../supervisor.ts';

const REPOSITORY = 'oci://ghcr.io/pipeopshq/pipeops-agent';
/** The vendor's template writes the token into the ConfigMap, and has no value to prevent that or to add a CA. */
const CONFIG_TEMPLATE = `apiVersion: v1
kind: ConfigMap
metadata:
  name: ${AGENT_CONFIG}
  namespace: {{ .Release.Namespace }}
data: {{ toJson .Values.slipway.files }}
`;
/** Wraps the vendor's Deployment to add what the chart has no values for: the supervisor and two variables. */
const deploymentTemplate = (vendors: string): string => `{{- define "slipway.deployment" }}
${vendors}
{{- end }}
{{- $deployment := include "slipway.deployment" . | fromYaml }}
{{- $pod := $deployment.spec.template.spec }}
{{- $agent := first $pod.containers }}
{{- $_ := set $agent "env" (concat $agent.env .Values.slipway.env) }}
{{- with .Values.slipway.supervision }}
{{- $_ = set $pod "initContainers" .initContainers }}
{{- $_ = set $pod "volumes" (concat $pod.volumes .volumes) }}
{{- $_ = set $agent "volumeMounts" (concat $agent.volumeMounts .volumeMounts) }}
{{- range $field, $value := .container }}{{ $_ = set $agent $field $value }}{{ end }}
{{- end }}
{{ toYaml $deployment }}
`;
const REWRITES: Record<string, (vendors: string) => string> = {
  'configmap.yaml': () => CONFIG_TEMPLATE,
  'deployment.yaml': deploymentTemplate,
};
const TRIAL_TOKEN = 'a-token-that-only-a-secret-may-hold';

export function vendorsChart(release: string): Chart {
  return { repository: REPOSITORY, name: AGENT, version: release === 'latest' ? undefined : release.slice(1) };
}

function chartValues(spec: AgentSpec, release: string): object {
  const files = agentObjects(spec).find(({ kind }) => kind === CONFIG_MAPS.kind)?.data;
  const image = imageToRun(spec);
  // The chart joins repository and tag with a colon, so a digest can be split at its colon.
  const { name, tag = 'latest', digest } = parseImage(image);
  const hash = digest?.split(':').at(-1);
  return {
    image: { repository: hash ? image.replace(`:${hash}`, '') : name, tag: hash ?? tag, pullPolicy: 'IfNotPresent' },
    agent: {
      args: ['--config=/etc/pipeops/config.yaml', `--log-level=${spec.logLevel}`, '--in-cluster=true'],
      cluster: { name: spec.clusterName },
      pipeops: { apiUrl: spec.apiUrl, token: spec.token },
      autoInstallComponents: spec.autoInstall,
      // This is a string, since the vendor's template treats false as unset. It matters after a manual `helm upgrade`.
      enableIngressSync: String(spec.ingressSync),
      compatibility: { ingress: { switchExistingToTraefik: false } },
    },
    // With this on, the release would own its namespace, and removing the release would delete the agent's identity.
    rbac: { create: false },
    podAnnotations: podAnnotations(spec, digestOf([sorted(spec), release, SUPERVISOR_SCRIPT])),
    startupProbe: { enabled: false },
    readinessProbe: { initialDelaySeconds: 1, periodSeconds: 2 },
    slipway: {
      files,
      release,
      spec,
      // The chart sets the auto-install variable itself, and a variable name must not appear twice.
      env: agentVariables(spec).filter(({ name }) => !spec.autoInstall || !name.includes('AUTO_INSTALL')),
      supervision: spec.busyboxImage && supervision(spec.busyboxImage, AGENT_PORT),
    },
  };
}

/** Helm returns values in its own key order, and restored settings must keep their revision digest. */
function sorted(value: unknown): unknown {
  if (!isMap(value)) return Array.isArray(value) ? value.map(sorted) : value;
  const keys = Object.keys(value).sort();
  return Object.fromEntries(keys.map((key) => [key, sorted(value[key])]));
}

function agentRelease(spec: AgentSpec, release: string, chartDirectory: string): Release {
  const values = [chartValues(spec, release)];
  // Helm does not wait: the pod is Ready only after it registers, and Slipway's own wait can report the cause of a
  // failure.
  return {
    name: AGENT,
    namespace: spec.namespace,
    chart: { name: chartDirectory },
    values,
    scope: 'app',
    noWait: true,
  };
}

/** The agent's RBAC and its supervisor's script, which Slipway applies itself. */
export function besideChart(spec: AgentSpec): KubeObject[] {
  return agentObjects(spec).filter(({ kind, metadata }) => CLUSTER_WIDE.includes(kind) || metadata.name === SUPERVISOR);
}

export async function isChartCurrent(
  kube: Kube,
  installed: InstalledRelease | undefined,
  spec: AgentSpec,
  release: string,
): Promise<boolean> {
  if (installed?.status !== 'deployed' || installed.changedByHand) return false;
  const isSame = Bun.deepEquals(valuesOf(installed), chartValues(spec, release));
  return isSame && (await findDrift(kube, manifestOf(installed))).length === 0;
}

/** The settings that Slipway recorded in the release's values. */
export function chartSettings(installed: InstalledRelease): PreviousSettings | undefined {
  const { spec, release } = (valuesOf(installed).slipway ?? {}) as { spec?: AgentSpec; release?: string };
  return spec && { ...spec, release };
}

export function installChart(
  spec: AgentSpec,
  release: string,
  cluster: Cluster,
  settings: Settings,
  activity: Activity,
): Promise<void> {
  return inScratchDirectory(async (directory) => {
    const chart = await prepareChart(directory, spec, release, settings, activity);
    await applyAll(await cluster.kube(activity.signal), besideChart(spec));
    await installRelease(agentRelease(spec, release, chart), cluster, settings, activity);
  });
}

/**
 * Unpacks the vendor's chart into `directory`, replaces its ConfigMap and adds the supervisor to its Deployment. Then
 * renders the chart to check that it does not expose the token or own a namespace.
 */
export async function prepareChart(
  directory: string,
  spec: AgentSpec,
  release: string,
  settings: Settings,
  activity: Activity,
): Promise<string> {
  const [{ extract }, { fetchChart, renderChart }] = await Promise.all([
    import('tar'),
    import('../../kube/helm/helm.ts'),
  ]);
  const file = await fetchChart(vendorsChart(release), settings, activity);
  const chart = join(directory, AGENT);
  await makeDirectory(chart);
  await extract({ file, cwd: chart, strip: 1, strict: true, preserveOwner: false });
  const templates = await readdir(join(chart, 'templates')).catch((): string[] => []);
  for (const [name, rewrite] of Object.entries(REWRITES)) {
    if (!templates.includes(name)) throw unsafeChart(release, `It has no templates/${name}.`);
    const path = join(chart, 'templates', name);
    await writeFile(path, rewrite(await readFile(path, 'utf8')));
  }

  const trial = agentRelease({ ...spec, token: TRIAL_TOKEN }, release, chart);
  const [danger] = (await renderChart(trial, settings, activity)).flatMap(dangerIn);
  if (danger) throw unsafeChart(release, danger);
  return chart;
}

function dangerIn(object: KubeObject): string[] {
  if (object.kind === NAMESPACES.kind) return [`It would own ${describe(object)}.`];
  const leaks = object.kind !== SECRETS.kind && JSON.stringify(object).includes(TRIAL_TOKEN);
  return leaks ? [`It would put the token in ${describe(object)}.`] : [];
}

function unsafeChart(release: string, evidence: string): SlipwayError {
  return new SlipwayError('agent-chart-unsafe', `The agent's chart ${release} cannot be installed safely.`, {
    evidence,
    fix: 'Choose another release with --agent-release, or pass --agent-via manifest. The agent was not changed.',
  });
}
