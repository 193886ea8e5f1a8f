import { TOKEN_PLACEHOLDER } from '../agent/live.ts';
import { AGENT_CONFIG, agentObjects } from '../agent/manifests.ts';
import { specOf, trustedCa } from '../agent/spec.ts';
import type { Caller } from '../engine/caller.ts';
import { yamlText } from '../engine/yaml.ts';
import { decodeSecret, type KubeObject, NAMESPACES, named, OURS, SECRETS, type Secret } from '../kube/objects.ts';
import type { Report } from './action.ts';

export async function run({ settings }: Caller): Promise<Report> {
  const ca = trustedCa(settings);
  const namespace = { ...named(NAMESPACES, settings.namespace), metadata: { name: settings.namespace, labels: OURS } };
  const objects = [namespace, ...agentObjects({ ...specOf(settings), token: TOKEN_PLACEHOLDER, ca }).map(editable)];
  const documents = objects.map(yamlText);
  const verbatim = documents.join('---\n').replace(`: ${TOKEN_PLACEHOLDER}`, `: "${TOKEN_PLACEHOLDER}"`).trimEnd();
  return { json: { objects }, text: [{ verbatim }] };
}

/**
 * Writes the Secret as plain text. It omits the cluster's name, which would override the name that `sed` puts in the
 * ConfigMap.
 */
function editable(object: KubeObject): KubeObject {
  if (object.kind !== SECRETS.kind || object.metadata.name !== AGENT_CONFIG) return object;
  const { PIPEOPS_CLUSTER_NAME: _name, ...stringData } = decodeSecret(object as Secret);
  return { ...object, data: undefined, stringData };
}
