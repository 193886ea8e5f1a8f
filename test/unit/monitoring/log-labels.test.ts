import { expect, test } from 'vitest';
import { releasesFor } from '../../../src/addons/plan.ts';
import { DISTROS } from '../../../src/distros/list.ts';
import { mergeValues } from '../../../src/engine/values.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const releases = releasesFor(resolveSettings(), { ...DISTROS.k3s.capabilities, ours: true }, 'small');
const config: string = mergeValues(releases.find(({ name }) => name === 'alloy').values).alloy.configMap.content;

/** Applies the configuration's rules as Prometheus's `replace` action does. */
function labelsOf(pod: Record<string, string>) {
  const found = { namespace: 'shop', pod_name: 'web-x2x', pod_container_name: 'main', pod_node_name: 'n1', ...pod };
  const labels = Object.fromEntries(Object.entries(found).map(([name, value]) => [`__meta_kubernetes_${name}`, value]));
  for (const [block] of config.matchAll(/^ {2}rule \{$.*?^ {2}\}$/gms)) {
    const attributes = [...block.matchAll(/(\w+) += (.*)/g)].map(([, name, value]) => [name, JSON.parse(value)]);
    const { source_labels, separator = ';', regex = '(.*)', target_label } = Object.fromEntries(attributes);
    const value = new RegExp(`^(?:${regex})$`).exec(source_labels.map((name) => labels[name]).join(separator))?.[1];
    if (value) labels[target_label] = value;
  }
  return Object.fromEntries(Object.entries(labels).filter(([name]) => !name.startsWith('__')));
}

test("a log stream has Promtail's labels", () => {
  const pod = {
    pod_label_app_kubernetes_io_name: 'store',
    pod_label_app: 'older',
    pod_label_app_kubernetes_io_instance: 'live',
    pod_label_component: 'api',
  };
  expect(labelsOf(pod)).toEqual({
    namespace: 'shop',
    pod: 'web-x2x',
    container: 'main',
    node: 'n1',
    node_name: 'n1',
    app: 'store',
    job: 'shop/store',
    instance: 'live',
    component: 'api',
  });
});

test.each([
  [{ pod_label_app: 'older', pod_controller_name: 'web-5d78c9869d' }, 'older'],
  [{ pod_controller_name: 'web-5d78c9869d' }, 'web'],
  [{ pod_controller_name: 'my-db' }, 'my-db'],
  [{}, 'web-x2x'],
])('a pod with %j is the app %s', (pod, app) => {
  expect(labelsOf(pod)).toMatchObject({ app, job: `shop/${app}` });
});
