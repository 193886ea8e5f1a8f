// Finds out from the logs of the agent and its supervisor why the agent is not registered.
import { SlipwayError, withEvidence } from '../engine/errors.ts';
import { type Finding, fail } from '../engine/findings.ts';
import { parseJson } from '../engine/values.ts';
import { lastLines } from '../host/exec.ts';

/** When PipeOps responds with these words, the agent deletes its cluster ID and next registers as a new cluster. */
const UNKNOWN_CLUSTER = /not registered|cluster not found/i;
/** Each fix ends with this text. `status` replaces it, since running `status` again would not fix anything. */
const AGAIN = 'the same command';

interface LogEntry {
  msg?: unknown;
  error?: string;
  supervisor?: string;
}

/** What a log shows about the time since the agent was last registered. */
interface LogSummary {
  /** The log shows a registration. */
  wasRegistered: boolean;
  /** The log ends with the agent registered. */
  isRegistered: boolean;
  /** The most recent reason why the agent is not registered. */
  failure?: SlipwayError;
  /** How many times it has failed. */
  failures: number;
  /**
   * The last error from PipeOps in this run of the agent. It is a refusal only while the agent waits to be registered.
   */
  refusal?: string;
}

export function summariseLog(log: string): LogSummary {
  const summary: LogSummary = { wasRegistered: false, isRegistered: false, failures: 0 };
  let [output, isExplained] = ['', false];
  const failWith = (failure: SlipwayError | undefined): void => {
    Object.assign(summary, { failure, isRegistered: false, failures: summary.failures + 1 });
    isExplained = true;
  };
  for (const line of log.split('\n')) {
    const { msg, error = '', supervisor } = parseJson<LogEntry>(line) ?? {};
    const says = (text: string): boolean => typeof msg === 'string' && msg.includes(text);
    if (supervisor === 'registered' || says('Cluster registered successfully') || says('Reconnected successfully')) {
      Object.assign(summary, { wasRegistered: true, isRegistered: true, failures: 0 });
      [summary.failure, summary.refusal, isExplained] = [undefined, undefined, false];
    } else if (supervisor) {
      if (supervisor === 'exited' && !isExplained) failWith(crashed(output));
      [summary.isRegistered, summary.refusal, output, isExplained] = [false, undefined, '', false];
    } else if (says('Non-retryable auth error')) {
      failWith(tokenRefused(error, true));
    } else if (says('Failed to create control plane client') || says('Reconnection failed')) {
      failWith(dialFailure(error, summary.wasRegistered));
    } else if (says('Attempting to reconnect')) {
      summary.isRegistered = false;
    } else if (says('Error message from control plane')) {
      summary.refusal = error;
    } else if (says('Agent stopped with error')) {
      if (error.includes('connect to gateway')) failWith(dialFailure(error, summary.wasRegistered));
      else if (summary.refusal) failWith(refusalOf(summary.refusal));
      else failWith(error.includes('timed out') ? unanswered(error) : crashed(error));
    } else output = `${output}\n${line}`.slice(-2_000);
  }
  return summary;
}

/**
 * Returns undefined if PipeOps only does not know the stored cluster ID, since the agent recovers from that by itself.
 */
export function refusalOf(evidence: string): SlipwayError | undefined {
  if (UNKNOWN_CLUSTER.test(evidence)) return undefined;
  const message = 'PipeOps accepted the connection but refused to register the cluster.';
  const fix = `Check the token's workspace and the cluster's name in PipeOps, then run ${AGAIN}.`;
  return new SlipwayError('agent-registration-refused', message, { evidence, fix });
}

export function crashed(log: string): SlipwayError {
  return new SlipwayError('agent-crashed', 'The agent stopped before it registered.', {
    evidence: lastLines(log, 3),
    fix: `Check that --agent-image is the PipeOps agent, fix the error above, and run ${AGAIN}.`,
  });
}

function tokenRefused(evidence: string | undefined, hasWorked: boolean): SlipwayError {
  const message = hasWorked
    ? 'PipeOps no longer accepts the token, which worked before. It may have been revoked.'
    : 'PipeOps refused the token.';
  const fix = `Get a new token from PipeOps, set PIPEOPS_TOKEN to it, and run ${AGAIN}.`;
  return new SlipwayError('agent-token-refused', message, { evidence, fix });
}

function dialFailure(evidence: string, hasWorked: boolean): SlipwayError {
  const status = /\(status (\d+)\)/.exec(evidence)?.[1];
  if (evidence.includes('connect to gateway')) {
    const message = status
      ? `The PipeOps gateway responded to the agent with HTTP status ${status}.`
      : 'The agent cannot reach the PipeOps gateway, which is a different host from the API.';
    const fix = `Check that your firewall and DNS allow direct outbound connections from the agent to the gateway. Then run ${AGAIN}.`;
    return new SlipwayError('agent-gateway-unreachable', message, { evidence, fix });
  }
  if (status === '401' || status === '403') return tokenRefused(evidence, hasWorked);
  const message = status
    ? `The PipeOps API URL responded to the agent with HTTP status ${status}.`
    : 'The agent cannot reach the PipeOps API.';
  const fix = `Check --api-url, --ca-file, and that the agent has direct outbound connectivity, since it does not use a proxy. Then run ${AGAIN}.`;
  return new SlipwayError('agent-api-unreachable', message, { evidence, fix });
}

function unanswered(evidence: string): SlipwayError {
  const fix = `Check that --api-url is the PipeOps API, then run ${AGAIN}.`;
  return new SlipwayError('agent-api-unreachable', "PipeOps did not respond to the agent's registration.", {
    evidence,
    fix,
  });
}

export function gaveUp(message: string, evidence?: string): SlipwayError {
  const fix = `Run ${AGAIN}, which restarts the agent. With --log-level warn it logs the cause.`;
  return new SlipwayError('agent-gave-up', message, { evidence, fix });
}

/**
 * Converts one of these failures to a finding for `status`. `hasWorked` means that these settings have registered
 * before.
 */
export function failureFinding(failure: SlipwayError, hasWorked: boolean, lead = ''): Finding {
  const error = hasWorked && failure.code === 'agent-token-refused' ? tokenRefused(failure.evidence, true) : failure;
  return fail('agent', `${lead}${withEvidence(error)}`, error.fix.replace(AGAIN, '`slipway install`'));
}
