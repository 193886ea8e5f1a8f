import { isMap } from '../../engine/values.ts';
import { readKubeYaml } from '../../engine/yaml.ts';
import type { KubeObject } from '../../kube/objects.ts';
import { withoutPulls } from '../../kube/pull-policy.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const documents = readKubeYaml(await Bun.stdin.text()).filter(isMap);
  const objects = documents.flatMap((each) => (each.kind === 'List' ? (each.items ?? []) : each)) as KubeObject[];
  for (const object of withoutPulls(objects)) session.reveal(`---\n${JSON.stringify(object)}`);
}
