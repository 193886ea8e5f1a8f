import { expect } from 'vitest';
import { PINNED_APPS } from '../../../src/download/versions.ts';
import { startKubenest } from '../../lab/apps/publish.ts';
import { fullRun, type HostProcess } from '../../lab/index.ts';
import { useSteps } from '../support/steps.ts';
import { type Bench, failed, finding } from './bench.ts';

const ID = '0b1e6a52-3c7d-4f0e-9a11-5d2c8e7f4b90';
const API_TOKEN = 'kubenest-api-token';
const INSTALL = `install kubenest --set cluster-id=${ID}`;
const HUB = 'wss://kubenest.lab.test:8443/ws/operator';
const OPERATOR = '-n kubenest-system deployment/operator-kubenest-operator-2-controller-manager';

const ARGO_CD = '-n kubenest-system service/operator-argocd-server';

const jwt = (claims: object) =>
  [{ alg: 'HS256' }, claims, 'signature']
    .map((part) => Buffer.from(JSON.stringify(part)).toString('base64url'))
    .join('.');
const withToken = (token: string) => ({ env: { SLIPWAY_KUBENEST_TOKEN: token } });

export function kubenestTests(bench: Bench) {
  const { app, attempt, get } = bench;
  let backend: HostProcess;
  const rotations = () => backend.stdout.match(/(agent-credentials|install-command) 200/g)?.length ?? 0;
  const operatorLogs = () =>
    bench.kubectl('-n kubenest-system logs -l control-plane=controller-manager --ignore-errors');
  const helm = async (command: string) =>
    JSON.parse(await bench.host.must(`/opt/lab/bin/helm -n kubenest-system ${command} -o json`, { user: 'dev' }));

  const test = useSteps();

  test.step('refuses a bad JWT, ws:// and a missing Argo CD before any change', async () => {
    backend = await startKubenest(bench.lab, bench.host, API_TOKEN, ID);
    const before = await bench.footprint();
    const direct = `${INSTALL} --set hub-url=${HUB}`;
    expect((await attempt(direct, withToken('not-a-jwt'))).error.message).toContain('must be a complete JWT');
    expect((await attempt(direct, withToken(jwt({ exp: 1e9 })))).error.message).toContain('expired at 2001-09-09');
    const refused = await attempt(
      `${direct.replace('wss:', 'ws:')} --set bundle-argo-cd=false`,
      withToken(jwt({ sub: ID })),
    );
    expect(failed(refused)).toEqual([
      'kubenest.prerequisite.cert-manager',
      'kubenest.prerequisite.argo-cd',
      'kubenest.hub',
    ]);
    expect(await bench.footprint()).toEqual(before);
  });

  test.step('fetches the credentials once, never in a dry run or a rerun, and is verified by the backend', async () => {
    const install = `${INSTALL} --set api-url=https://kubenest.lab.test:8443 --with-prerequisites`;
    const env = { SLIPWAY_KUBENEST_API_TOKEN: API_TOKEN };
    await app(`${install} --dry-run`, { env });
    expect(backend.stdout).not.toMatch(/GET|POST/);
    const refused = await attempt(install, { env: { SLIPWAY_KUBENEST_API_TOKEN: 'a-wrong-token' } });
    expect(refused.error).toMatchObject({ code: 'kubenest-backend', message: expect.stringContaining('401') });

    const tooOld = await attempt(install, { env });
    expect(tooOld.error).toMatchObject({ code: 'kubenest-backend', message: expect.stringContaining('2.3.4 ignores') });
    expect(failed(await attempt(install, { env }))).toEqual(['kubenest.deploy-key']);

    const done = await app(`${install} --set version=2.3.5`, { env });
    expect((await get(ARGO_CD)).spec.type).toBe('ClusterIP');
    const values = await helm('get values operator');
    expect(values).toMatchObject({
      kubenest: {
        backendURL: HUB,
        clusterID: ID,
        bootstrapController: { gitRepoBranch: 'live', gitSSHPrivateKey: 'line one\nline two of the key\n' },
      },
      bootstrap: { argocd: { enabled: true }, certManager: { enabled: false }, gitea: { enabled: false } },
    });
    expect(await helm('list')).toMatchObject([{ chart: 'kubenest-operator-2-2.3.5' }]);
    const seen =
      JSON.stringify(done) +
      (await bench.kubectl('get configmaps -A -o json')) +
      (await bench.host.must('cat /home/guest/.local/state/slipway/logs/*'));
    for (const secret of [values.kubenest.jwtSecret, API_TOKEN, 'two of the key']) expect(seen).not.toContain(secret);
    await bench.expectIdleRerun('kubenest');
    expect(rotations()).toBe(1);
  });

  test.step("falls back to the guide's API, restarts the operator with the new JWT, and runs no returned command", async () => {
    await bench.kubectl(`patch ${ARGO_CD} -p {"spec":{"type":"NodePort"}}`);
    await app('install kubenest --set token= --set api-url=https://kubenest.lab.test:8444');
    expect((await get(ARGO_CD)).spec.type).toBe('NodePort');
    expect(backend.stdout).toContain('POST /agent-credentials 404\nGET /install-command 200');
    expect(await bench.host.exists('/tmp/the-returned-command-ran')).toBe(false);
  });

  test.step('with a JWT that is passed directly, it verifies by the log, and waits while the hub refuses', async () => {
    const good = (await helm('get values operator')).kubenest.jwtSecret;
    const running = bench.host.spawnSlipway('app install kubenest --set api-token='.split(' '), {
      user: 'guest',
      ...withToken(jwt({ sub: ID })),
    });
    await running.waitForText('has not connected to wss://');
    await running.signal('SIGINT');
    await running.done;
    if (fullRun) {
      const late = await attempt('install kubenest --timeout 30s');
      expect(late.error).toMatchObject({
        code: 'kubenest-not-connected',
        evidence: expect.stringContaining('401'),
        fix: expect.stringContaining('SLIPWAY_KUBENEST_TOKEN'),
      });
    }

    await bench.write('jwt.txt', `\uFEFF${good}\r\n`);
    await app('install kubenest --set token-file=jwt.txt');
    expect(await operatorLogs()).toMatch(/^connected to hub/m);
    await app(`install kubenest --set version=${PINNED_APPS.kubenest}`);
    expect(await operatorLogs()).toContain('WebSocket connection established');
    expect(rotations()).toBe(2);
  });

  test.runIf(fullRun)('explains a crashing operator, and a Secret with a missing key', async () => {
    const crashing = await attempt('install kubenest', withToken(jwt({})));
    expect(crashing.error).toMatchObject({ code: 'kubenest-operator-crashing' });
    await bench.kubectl('-n kubenest-system create secret generic half --from-literal=token=x');
    await bench.write('half.yaml', 'kubenest: { operatorTokenSecret: half }');
    const stuck = await attempt('install kubenest --set chart-values=half.yaml');
    expect(stuck.error).toMatchObject({
      code: 'kubenest-secret-incomplete',
      evidence: expect.stringContaining('cluster-id'),
    });
    await bench.kubectl('-n kubenest-system delete secret half');
  });

  test('renders with no secret in any format', async () => {
    const env = { SLIPWAY_KUBENEST_TOKEN: jwt({ sub: ID }), SLIPWAY_KUBENEST_GIT_TOKEN: 'the-git-token' };
    for (const format of ['manifests', 'flux', 'argocd']) {
      const text = await bench.render(`kubenest --set cluster-id=${ID} --set hub-url=${HUB} --format ${format}`, {
        env,
      });
      for (const secret of [...Object.values(env), 'secret-reference']) expect(text).not.toContain(secret);
      expect(text).toContain('create the Secret kubenest-system/kubenest-credentials yourself, with token, cluster-id');
      expect(text).toMatch(/^# Left out: .*git-token/m);
      expect(text.includes('# Install first: Argo CD.')).toBe(format === 'argocd');
    }
  });

  test.step('an uninstall warns of what was bundled, and keeps the CRDs until a purge', async () => {
    const removed = await app('uninstall kubenest --force');
    expect(finding(removed, 'kubenest.bundled').message).toContain('Argo CD');
    expect(removed.kept).toContain('CustomResourceDefinition stackdeploys.apps.kubenest.io');
    expect([await get(OPERATOR), await get('-n cert-manager deployment/cert-manager')]).toEqual([undefined, undefined]);
    expect(await get('crd/stackdeploys.apps.kubenest.io')).toBeDefined();
    await app('uninstall kubenest --force --purge');
    expect([await get('crd/stackdeploys.apps.kubenest.io'), await get('namespace/kubenest-system')]).toEqual([
      undefined,
      undefined,
    ]);
  });

  test.runIf(fullRun)('uses an existing Argo CD, and refuses to bundle a second', async () => {
    await bench.write('argo.yaml', 'name: argo\nprerequisites: [argo-cd]\nsteps: [{check: {program: sh}}]');
    await app('install ./argo.yaml --with-prerequisites');
    const direct = `${INSTALL} --set hub-url=${HUB} --with-prerequisites --dry-run`;
    const options = withToken(jwt({ sub: ID }));
    expect((await app(direct, options)).apps[0].inputs['bundle-argo-cd']).toBe(false);
    expect(failed(await attempt(`${direct} --set bundle-argo-cd=true`, options))).toEqual(['kubenest.bundle-argo-cd']);
    await app('uninstall argo --force --purge');
    expect(await get('-n argocd deployment/argocd-server')).toBeUndefined();
  });
}
