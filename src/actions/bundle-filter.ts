import { isMap } from '../engine/values.ts';
import { readKubeYaml } from '../engine/yaml.ts';
import type { KubeObject } from '../kube/objects.ts';
import { withoutPulls } from '../kube/pull-policy.ts';
import type { Report } from './action.ts';

export async function run(): Promise<Report> {
  const documents = readKubeYaml(await Bun.stdin.text()).filter(isMap);
  const objects = documents.flatMap((each) => (each.kind === 'List' ? (each.items ?? []) : each)) as KubeObject[];
  return { text: withoutPulls(objects).map((object) => ({ unredacted: `---\n${JSON.stringify(object)}` })) };
}
