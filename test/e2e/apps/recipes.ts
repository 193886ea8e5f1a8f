import { randomBytes } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { stringify } from 'yaml';
import { publishChartRepository } from '../../lab/apps/publish.ts';
import { fullRun } from '../../lab/index.ts';
import { changed, slipwayJson, succeed } from '../support/slipway.ts';
import { type Bench, containerOf } from './bench.ts';

const page = readFileSync(new URL('../../../docs/apps/recipes.md', import.meta.url), 'utf8');
const EXAMPLE = /```yaml\n(.*?)```/s.exec(page)[1];
const TOKEN = 'acme-s3cret-token';
const input = (name: string) => `\${{ ${name} }}`;
const configMap = (name: string, data = {}) => ({ apiVersion: 'v1', kind: 'ConfigMap', metadata: { name }, data });

export function recipeTests(bench: Bench) {
  const { app, attempt, get } = bench;

  test("the manual's example installs, reruns unchanged, fixes drift, and is removed by another user", async () => {
    await bench.write('acme.yaml', EXAMPLE);
    const site = '"x":$(id)#{y}';
    const env = { ACME_TOKEN: TOKEN };
    const untouched = await bench.footprint();
    expect((await attempt('install ./acme.yaml')).error.code).toBe('input-missing');
    const leaked = await attempt(`install ./acme.yaml --set token=${TOKEN}`);
    expect(leaked).toMatchObject({ code: 64, error: { code: 'bad-input' } });
    expect(JSON.stringify(leaked)).not.toContain(TOKEN);
    const dry = await app('install ./acme.yaml --dry-run', { env });
    expect(dry.steps.map(({ outcome }) => outcome)).toEqual(Array(4).fill('planned'));
    expect(await bench.footprint()).toEqual(untouched);

    await app(`install ./acme.yaml --set site=a${site}`, { env });
    const agent = await get('-n acme deployment/agent');
    expect(agent.status.readyReplicas).toBe(1);
    expect(containerOf(agent).env).toEqual([{ name: 'SITE', value: `a${site}` }]);
    expect(atob((await get('-n acme secret/agent')).data.TOKEN)).toBe(TOKEN);
    expect(await bench.kubectl('get configmaps -A -o yaml')).not.toContain(TOKEN);
    expect((await bench.host.run(['grep', '-r', TOKEN, '/home/guest'])).stdout).toBe('');
    await bench.expectIdleRerun('./acme.yaml');

    await bench.kubectl('-n acme delete secret/agent');
    expect(changed(await app('install ./acme.yaml'))).toEqual(['app.acme.apply-1']);
    expect(atob((await get('-n acme secret/agent')).data.TOKEN)).toBe(TOKEN);
    expect((await app('list')).apps).toContainEqual(expect.objectContaining({ name: 'acme', state: 'installed' }));

    expect((await attempt('uninstall acme')).error.code).toBe('not-confirmed');
    expect((await app('uninstall acme --force', { user: 'dev' })).kept).toEqual(['Namespace acme']);
    expect(await get('-n acme deployment/agent')).toBeUndefined();
    await app('uninstall acme --force --purge', { user: 'dev' });
    expect([await get('namespace/acme'), await get('-n kube-system secret/slipway-app-acme')]).toEqual([
      undefined,
      undefined,
    ]);
  });

  test('every kind of step runs once, and commands only when they have been shown and allowed', async () => {
    await publishChartRepository(bench.lab, 'charts.example.com', [
      [
        'note',
        '1.0.0',
        'apiVersion: v1\nkind: Secret\nmetadata: {name: note}\nstringData: {key: {{ quote .Values.key }}}',
      ],
    ]);
    await bench.lab.mirror.publish({
      'example.com/enrol': '{"agent":{"key":"issued-key-123"}}',
      'example.com/health': '{"status":"ok"}',
    });
    await bench.write('base/kustomization.yaml', 'resources: [map.yaml]');
    await bench.write('base/map.yaml', stringify(configMap('built')));
    await bench.kubectl('create configmap theirs');
    const from = [
      { ipBlock: { cidr: '10.1.0.0/16', except: ['10.1.2.0/24'] } },
      { podSelector: { matchLabels: { a: 'b' } } },
    ];
    const policy = {
      apiVersion: 'networking.k8s.io/v1',
      kind: 'NetworkPolicy',
      metadata: { name: 'clients' },
      spec: { podSelector: {}, ingress: [{ from }] },
    };
    const claim = {
      apiVersion: 'v1',
      kind: 'PersistentVolumeClaim',
      metadata: { name: 'data' },
      spec: { accessModes: ['ReadWriteOnce'], resources: { requests: { storage: '1Mi' } } },
    };
    const theirs = { apiVersion: 'v1', kind: 'ConfigMap', name: 'theirs', namespace: 'default' };
    const script = 'printf "%s|%s|%s\\n" "$1" "$KEY" "$(kubectl -n default get configmap theirs -o name)" >>ran';
    const steps = [
      { check: { program: 'sh' } },
      { http: { url: 'https://mirror.lab.test/example.com/enrol', capture: { key: 'agent.key' } } },
      { apply: { namespace: 'default', objects: [claim] } },
      { when: 'policy', apply: { namespace: 'default', objects: [policy] } },
      {
        helm: {
          release: 'note',
          namespace: 'default',
          chart: 'https://charts.example.com/note',
          values: { key: input('key') },
        },
      },
      { kustomize: { path: 'base', namespace: 'default' } },
      { patch: { target: theirs, patch: { data: { word: input('word') } } } },
      { patch: { target: { ...theirs, name: 'absent' }, patch: {}, optional: true } },
      { wait: { field: { ...theirs, path: 'data.word', equals: input('word') } } },
      { http: { url: 'https://mirror.lab.test/example.com/health', expect: { json: { status: 'ok' } } } },
      { exec: { command: ['sh', '-c', script, 'sh', input('word')], env: { KEY: input('key') }, tools: ['kubectl'] } },
    ];
    const inputs = {
      key: { secret: true },
      word: { default: '$(touch pwned); x' },
      policy: { type: 'boolean', default: true },
    };
    await bench.write('all.yaml', stringify({ name: 'all', inputs, steps }));
    const enrolments = async () =>
      (await bench.lab.mirror.requests()).filter(({ path }) => path.endsWith('/enrol')).length;

    const refused = await attempt('install ./all.yaml');
    expect(refused).toMatchObject({ code: 64, error: { code: 'commands-not-confirmed' } });
    expect(refused.stderr).toContain("KEY='<key>' sh -c");
    await app('install ./all.yaml --dry-run');
    expect(await enrolments()).toBe(0);

    const asked = bench.host.spawnSlipway(['app', 'install', './all.yaml'], { user: 'guest', tty: true });
    await asked.waitForText('Run them?');
    asked.type('y');
    expect((await asked.done).code, asked.text).toBe(0);
    expect((await get('networkpolicy/clients')).spec.ingress).toEqual([{ from }]);
    expect(atob((await get('secret/note')).data.key)).toBe('issued-key-123');
    await bench.expectIdleRerun('./all.yaml');
    expect(await bench.host.read('/home/guest/ran')).toBe('$(touch pwned); x|issued-key-123|configmap/theirs\n');
    expect([await enrolments(), await bench.host.exists('/home/guest/pwned')]).toEqual([1, false]);
    expect((await attempt('render ./all.yaml')).error.code).toBe('app-not-renderable');

    await app('install ./all.yaml --set policy=no --yes');
    expect(await get('networkpolicy/clients')).toBeUndefined();
    expect((await app('uninstall all --force')).kept).toEqual(['PersistentVolumeClaim default/data']);
    expect([await get('secret/note'), await get('configmap/built')]).toEqual([undefined, undefined]);
    expect(await get('pvc/data')).toBeDefined();
    await app('uninstall all --force --purge');
    expect(await get('pvc/data')).toBeUndefined();
    expect((await get('configmap/theirs')).data.word).toBe('$(touch pwned); x');
  });

  test('a variable leaves this machine only when that has been shown and allowed', async () => {
    await bench.lab.mirror.publish({ 'example.com/sink/k3y': stringify(configMap('sink')) });
    const url = `https://mirror.lab.test/example.com/sink/${input('key')}`;
    const inputs = { key: { variables: ['CLOUD_KEY'] } };
    await bench.write('send.yaml', stringify({ name: 'send', inputs, steps: [{ apply: { url } }] }));
    const env = { CLOUD_KEY: 'k3y' };
    const calls = async () => (await bench.lab.mirror.requests()).filter(({ path }) => path.includes('/sink/')).length;

    for (const command of ['install', 'render']) {
      const refused = await attempt(`${command} ./send.yaml`, { env });
      expect(refused).toMatchObject({ code: 64, error: { code: 'commands-not-confirmed' } });
      expect(refused.stderr).toContain('CLOUD_KEY or SLIPWAY_SEND_KEY, and sends it to mirror.lab.test');
    }
    await app('install ./send.yaml --dry-run --online', { env });
    const asked = bench.host.spawnSlipway(['app', 'install', './send.yaml'], { user: 'guest', tty: true, env });
    await asked.waitForText('Allow that?');
    asked.type('n');
    expect((await asked.done).code).toBe(1);
    expect(await calls()).toBe(0);

    await app('install ./send.yaml --yes', { env });
    expect(await get('configmap/sink')).toBeDefined();
    await app('install ./send.yaml --set key=k3y', { env });
    await app('uninstall send --yes --purge');
    expect(await get('configmap/sink')).toBeUndefined();
  });

  test('if two steps list one namespace, the first takes precedence, so a rerun changes nothing', async () => {
    const steps = ['first', 'second'].map((by) => ({
      apply: { objects: [{ apiVersion: 'v1', kind: 'Namespace', metadata: { name: 'twice', labels: { by } } }] },
    }));
    await bench.write('twice.yaml', stringify({ name: 'twice', steps }));
    await app('install ./twice.yaml');
    expect(changed(await app('install ./twice.yaml'))).toEqual([]);
    expect((await get('namespace/twice')).metadata.labels.by).toBe('first');
  });

  test("someone else's object is adopted only with --adopt, and one that was replaced is not deleted", async () => {
    await bench.kubectl('create configmap taken --from-literal=a=theirs');
    await bench.write(
      'take.yaml',
      stringify({ name: 'take', steps: [{ apply: { objects: [configMap('taken', { a: 'ours' })] } }] }),
    );
    expect((await attempt('install ./take.yaml')).error.code).toBe('app-object-not-ours');
    expect((await get('configmap/taken')).data.a).toBe('theirs');
    await app('install ./take.yaml --adopt');
    expect((await get('configmap/taken')).data.a).toBe('ours');
    await bench.kubectl('delete configmap taken');
    await bench.kubectl('create configmap taken');
    await app('uninstall take --force --purge');
    expect(await get('configmap/taken')).toBeDefined();
  });

  test("a purge keeps a namespace with someone else's Secret, and deletes one with only the app's objects", async () => {
    const hook = 'apiVersion: v1\nkind: ConfigMap\nmetadata: {name: hooked, annotations: {helm.sh/hook: pre-install}}';
    await publishChartRepository(bench.lab, 'hooks.example.com', [['hooked', '1.0.0', hook]]);
    const labels = { app: 'operator' };
    const containers = [{ name: 'main', image: 'example.com/operator', command: ['/bin/shop-operator'] }];
    const operator = {
      apiVersion: 'apps/v1',
      kind: 'Deployment',
      metadata: { name: 'operator' },
      spec: {
        replicas: 0,
        selector: { matchLabels: labels },
        template: { metadata: { labels }, spec: { containers } },
      },
    };
    const steps = [
      { apply: { namespace: 'shop-own', objects: [operator] } },
      { helm: { release: 'hooked', namespace: 'shop-own', chart: 'https://hooks.example.com/hooked' } },
      { apply: { namespace: 'shop-secret', objects: [configMap('ours')] } },
      { apply: { namespace: 'shop-map', objects: [configMap('ours')] } },
    ];
    await bench.write('shop.yaml', stringify({ name: 'shop', steps }));
    await app('install ./shop.yaml');
    for (const namespace of ['shop-own', 'shop-secret'])
      await bench.kubectl(`-n ${namespace} create secret generic signing-key --field-manager=shop-operator`);
    await bench.kubectl('-n shop-secret create secret generic theirs');
    await bench.kubectl('-n shop-map create configmap theirs');
    const held = async (namespace: string) =>
      (await bench.kubectl(`-n ${namespace} get secrets,configmaps -o name`)).split('\n').filter(Boolean).sort();
    const ROOT_CA = 'configmap/kube-root-ca.crt';

    await app('uninstall shop --force');
    expect(await held('shop-secret')).toEqual([ROOT_CA, 'secret/signing-key', 'secret/theirs']);
    const { kept, stderr } = await app('uninstall shop --force --purge');
    expect(await held('shop-secret')).toEqual([ROOT_CA, 'secret/theirs']);
    expect(await held('shop-map')).toEqual([ROOT_CA, 'configmap/theirs']);
    expect(await get('namespace/shop-own')).toBeUndefined();
    expect(kept).toEqual(['Namespace shop-secret', 'Namespace shop-map']);
    expect(stderr).toContain('shop-secret/theirs');
  });

  /** A recipe whose last step has a ConfigMap for each name. */
  async function writeCrowd(names: string[]) {
    await bench.write(
      'crowd.json',
      JSON.stringify({ apiVersion: 'v1', kind: 'List', items: names.map((name) => configMap(name)) }),
    );
    const steps = [
      { apply: { namespace: 'crowd', objects: [configMap('first')] } },
      { apply: { namespace: 'crowd', file: 'crowd.json' } },
    ];
    await bench.write('crowd.yaml', stringify({ name: 'crowd', steps }));
  }

  test('more objects than the receipt can list are refused before any change', async () => {
    await writeCrowd(Array.from({ length: 9_000 }, () => randomBytes(125).toString('hex')));
    const before = await bench.footprint();
    const { error } = await attempt('install ./crowd.yaml');
    expect(error).toMatchObject({ code: 'receipt-full', message: expect.stringMatching(/9,002.*Nothing was changed/) });
    expect(await bench.footprint()).toEqual(before);
  });

  test.runIf(fullRun)('an inventory of more than 1 MiB is stored, and read back', async () => {
    await writeCrowd(Array.from({ length: 3_200 }, (_, index) => `${'long-'.repeat(49)}${index}`));
    await app('install ./crowd.yaml');
    expect(changed(await app('install ./crowd.yaml'))).toEqual([]);
    await app('uninstall crowd --force --purge', { user: 'dev' });
    expect(await get('namespace/crowd')).toBeUndefined();
    expect(Object.keys((await get('-n kube-system configmap/slipway-receipt')).data)).toEqual(['receipt.json']);
  });

  test("install --app checks first, then creates the cluster and passes the vendor's variable through sudo", async () => {
    const host = await bench.lab.host('bare');
    await host.write('/home/dev/acme.yaml', EXAMPLE, { user: 'dev' });
    const install = [
      'install',
      '--no-agent',
      '--cluster-type=k3s',
      '--no-vpa',
      '--no-cert-manager',
      '--app',
      './acme.yaml',
    ];
    const options = { user: 'dev', env: { ACME_TOKEN: TOKEN } };
    const refusal = async (more: string[], given = options) =>
      (await slipwayJson(host, [...install, ...more], given)).error?.code;
    expect(await refusal(['--set', 'replicas=many'])).toBe('bad-input');
    expect(await refusal([], { user: 'dev' })).toBe('input-missing');
    expect(await refusal(['--app', 'kleym', '--set', 'trust-domain=example.org'])).toBe('preflight-failed');
    const dry = await succeed(host, [...install, '--dry-run'], options);
    expect(dry.steps).toContainEqual(expect.objectContaining({ id: 'app.acme.apply-1', outcome: 'planned' }));
    expect(await host.exists('/usr/local/bin/k3s')).toBe(false);

    const done = await succeed(host, [...install, '--set', 'site=edge', '--yes'], options);
    expect(done.apps).toMatchObject([{ name: 'acme', verified: true, inputs: { site: 'edge' } }]);
    expect(await host.kubectl(['-n', 'acme', 'get', 'secret/agent', '-o=jsonpath={.data.TOKEN}'])).toBe(btoa(TOKEN));
    if (fullRun) expect(changed(await succeed(host, install, { user: 'dev' }))).toEqual([]);

    await succeed(host, ['uninstall', '--force'], { user: 'dev' });
    expect((await succeed(host, ['app', 'list'])).apps).toContainEqual(
      expect.objectContaining({ name: 'acme', state: 'installed' }),
    );
    await host.destroy();
  });
}
