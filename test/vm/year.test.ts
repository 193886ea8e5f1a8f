// The clock moves on 400 days, and nobody touches the server: only its timer acts.
import { expect, onTestFailed, test } from 'vitest';
import {
  ADMIN,
  DAY_MS,
  endOf,
  gaugesOf,
  KUBELET,
  lastRenewalRun,
  pidOf,
  renewalLog,
} from '../e2e/support/certificates.ts';
import { slipwayJson, succeed } from '../e2e/support/slipway.ts';
import { useLab, waitFor } from '../lab/index.ts';
import { startVm, type Vm } from '../lab/vm/index.ts';

const ENTRY = '/home/dev/.kube/config';
const dev = { user: 'dev' };
// An emulated CPU outlasts the deadlines that suit real ones.
const PATIENT = ['--timeout', '900s'];
const eventually = <T>(what: string, condition: () => Promise<T>, timeoutMs = 420_000) =>
  waitFor(condition, { what, timeoutMs });

let vm: Vm;
let today = 0;
const lab = useLab();
const began = Date.now();
const say = (text: string) => console.log(`${Math.round((Date.now() - began) / 1000)} s, day ${today}: ${text}`);
const now = async () => Number(await vm.must('date +%s')) * 1000;
const asUser = (words: string) => vm.must(`kubectl ${words}`, dev);

/** Sets the clock forward, which makes the timer fire, and gives the result of that run. */
async function moveTo(day: number) {
  const before = await eventually('the last run to end', () => lastRenewalRun(vm).then((run) => run.isOver && run));
  await vm.must(['date', '--set', `@${(await now()) / 1000 + (day - today) * 86_400}`]);
  today = day;
  await eventually(`the timer to fire on day ${day}`, () =>
    lastRenewalRun(vm).then((run) => run.ended !== before.ended || !run.isOver),
  );
  const { result } = await eventually(
    `the timer's run on day ${day} to end`,
    () => lastRenewalRun(vm).then((run) => run.isOver && run.ended !== before.ended && run),
    720_000,
  );
  say(`the timer's run ended with ${result}`);
  return result;
}

async function showState() {
  const { stdout, stderr } = await vm.run(`set +e; date; systemctl list-timers --all --no-pager
    systemctl status --no-pager --lines=0 k3s slipway-renew.timer slipway-renew.service
    journalctl --unit=slipway-renew --output=cat --no-pager --lines=80
    for file in /var/lib/rancher/k3s/{server/tls,agent}/*.crt; do echo $file $(openssl x509 -noout -enddate -in $file); done
    journalctl --unit=k3s --output=cat --no-pager --lines=60 | cut -c-300
    timeout 60 k3s kubectl get nodes,pods --all-namespaces --output=wide
    timeout 60 k3s kubectl logs --namespace=pipeops-system deployment/pipeops-agent --tail=30`);
  say(`failed\n${stdout}${stderr}`);
}

test("after 400 days the node, the agent and the user's kubectl still work", { timeout: 2_700_000 }, async () => {
  vm = await startVm(lab, 'server');
  onTestFailed(showState, 300_000);
  const { agent } = await succeed(vm, ['install', '--yes', '--cluster-type', 'k3s', ...PATIENT], dev);
  await vm.must(`cp ${ENTRY} first-day`, dev);
  const agentPod = () => asUser('get pods --namespace=pipeops-system --output=name');
  const [firstEnd, firstPid, firstPod] = [await endOf(vm, ADMIN), await pidOf(vm), await agentPod()];
  expect(Math.round((firstEnd - (await now())) / DAY_MS)).toBe(365);
  say('installed');

  // 125 days are left, so a restart would renew nothing.
  expect(await moveTo(240)).toBe('success');
  expect([await pidOf(vm), await endOf(vm, ENTRY)]).toEqual([firstPid, firstEnd]);

  // The timer keeps its usual deadlines. If this slow machine misses one, the next night does the rest.
  for (const day of [250, 251, 252]) {
    if ((await moveTo(day)) === 'success') break;
    say(await renewalLog(vm));
    await eventually('k3s to answer', () => vm.must('k3s kubectl get --raw=/readyz'));
  }
  const renewedEnd = await endOf(vm, ADMIN);
  expect(renewedEnd).toBeGreaterThan(firstEnd + 249 * DAY_MS);
  expect(await endOf(vm, ENTRY)).toBe(renewedEnd);
  expect(await endOf(vm, KUBELET)).toBeGreaterThan(firstEnd + 249 * DAY_MS);
  expect((await gaugesOf(vm))['control-plane']).toBeGreaterThan(firstEnd + 249 * DAY_MS);

  const renewedPid = await pidOf(vm);
  expect(await moveTo(400)).toBe('success');
  const arrived = await now();
  expect(arrived).toBeGreaterThan(firstEnd + 34 * DAY_MS);
  expect(await pidOf(vm)).toBe(renewedPid);

  const stale = await vm.run('kubectl --kubeconfig=first-day get nodes', dev);
  expect(stale.stderr, 'the kubeconfig of the first day has expired').toMatch(/logged in|Unauthorized|credentials/);
  const heartbeat = "get lease server --namespace=kube-node-lease --output=jsonpath='{.spec.renewTime}'";
  await eventually('the kubelet to report', async () => Date.parse(await asUser(heartbeat)) > arrived);
  expect(firstPod).toContain((await agentPod()).trim() || 'a pod');
  await eventually('a log through the kubelet', () =>
    asUser('logs --namespace=pipeops-system deployment/pipeops-agent --tail=5').then(() => true),
  );
  say("the node and the user's kubectl work");

  const connectedAs = async () =>
    (await lab.pipeops.connected()).filter(({ cluster_id }) => cluster_id === agent.clusterId);
  await lab.pipeops.dropLinks();
  const [{ hostname }] = await eventually('the agent to connect again', () =>
    connectedAs().then((all) => all.length > 0 && all),
  );
  await eventually('status to pass', async () => {
    const { code, findings, error } = await slipwayJson(vm, ['status', ...PATIENT], dev);
    expect(code, JSON.stringify([error, findings])).toBe(0);
    expect(findings.filter(({ id }) => id.includes('certificate'))).toMatchObject([{ level: 'pass' }]);
    return true;
  });
  say('the agent is connected, and status passes');

  // A new pod needs the controllers, the scheduler, DNS and a service account token that is valid today.
  await asUser('delete pods --all --namespace=pipeops-system --wait=false');
  await eventually("the agent's new pod to register as the same cluster", async () =>
    (await connectedAs()).some((each) => each.hostname !== hostname),
  );
  say('a new pod has registered');
});
