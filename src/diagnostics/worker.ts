// The status of a k3s worker. A worker has no kubeconfig, so the API is queried with the kubelet's certificate.

import { askAsKubelet } from '../distros/k3s/join/membership.ts';
import { type Answer, jsonOf, reach } from '../distros/k3s/join/reach.ts';
import { logCommand, serviceState } from '../distros/k3s/service.ts';
import { type SlipwayError, toSlipwayError, withEvidence } from '../engine/errors.ts';
import { type Finding, fail, pass, skip, warn } from '../engine/findings.ts';
import type { Node } from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';
import { nodeTroubles } from './status.ts';

const REJOIN = 'Run `slipway cluster-info` on a server, and run its join command here.';

export interface WorkerState {
  service: { active: boolean; pid?: number };
  /** Why the server that this worker joined cannot be reached. */
  unreachable?: SlipwayError;
  /** The response of any server to a request for this Node with the kubelet's certificate. */
  answer?: Answer;
}

export async function workerFindings(settings: Settings, signal: AbortSignal): Promise<Finding[]> {
  const { server, nodeName } = settings;
  const [service, unreachable, answer] = await Promise.all([
    serviceState('worker', signal),
    server ? reach(server, signal).then(() => undefined, toSlipwayError) : undefined,
    askAsKubelet('worker', settings, `/api/v1/nodes/${nodeName}`, signal),
  ]);
  return judgeWorker(settings, { service, unreachable, answer });
}

export function judgeWorker(settings: Pick<Settings, 'server' | 'nodeName'>, state: WorkerState): Finding[] {
  return [serviceFinding(state), serverFinding(settings.server, state), ...ownNodeFindings(settings.nodeName, state)];
}

function serviceFinding({ service }: WorkerState): Finding {
  const id = 'worker.service';
  const log = `\`${logCommand('worker')}\``;
  if (service.active) return pass(id, 'This host is a k3s worker, and the k3s-agent service is running.');
  return service.pid
    ? fail(id, 'The k3s-agent service has not finished starting.', `If this continues, see ${log}.`)
    : fail(id, 'The k3s-agent service is not running.', `Start it with \`slipway start\`, or see ${log}.`);
}

function serverFinding(server: string | undefined, { unreachable, answer }: WorkerState): Finding {
  const id = 'worker.server';
  if (!server) return fail(id, "k3s's configuration does not specify a server.", REJOIN);
  if (!unreachable) return pass(id, `The server ${server} is reachable.`);
  return answer
    ? warn(id, `${withEvidence(unreachable)} Another server of the cluster is reachable.`, unreachable.fix)
    : fail(id, `This worker cannot reach its server: ${withEvidence(unreachable)}`, unreachable.fix);
}

function ownNodeFindings(name: string | undefined, { unreachable, answer }: WorkerState): Finding[] {
  const id = `node.${name}`;
  const node = jsonOf<Node>(answer);
  if (node) {
    const troubles = nodeTroubles(node);
    const version = node.status?.nodeInfo?.kubeletVersion;
    return troubles.length > 0 ? troubles : [pass(id, `Node ${name} is Ready, with ${version}.`)];
  }
  if (answer?.status === 404) {
    const fix = `To leave, run \`slipway uninstall --uninstall-k3s\`. To join again: ${REJOIN}`;
    return [fail(id, `The cluster has no Node ${name}: it was removed.`, fix)];
  }
  if (unreachable && !answer)
    return [skip(id, `The state of Node ${name} is not known, because no server is reachable.`)];
  const cause = answer
    ? `The server refuses this kubelet's certificate, with HTTP ${answer.status}.`
    : "The server does not respond to a request with this kubelet's certificate.";
  const fix = `Run \`slipway status\` on the server, and see \`${logCommand('worker')}\` here.`;
  return [fail(id, `Node ${name} cannot be read. ${cause}`, fix)];
}
