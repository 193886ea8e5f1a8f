// Why the agent is not registered, as its log and its supervisor's tell it.
import { SlipwayError, withEvidence } from '../engine/errors.ts';
import { type Finding, fail } from '../engine/findings.ts';
import { parseJson } from '../engine/values.ts';
import { lastLines } from '../host/exec.ts';

/** The agent erases its cluster ID at these words, and registers as a new cluster at its next start. */
const UNKNOWN_CLUSTER = /not registered|cluster not found/i;
/** The command that each fix ends in, which for `status` is another than the one that failed. */
const AGAIN = 'the same command';

interface LogEntry {
  msg?: unknown;
  error?: string;
  supervisor?: string;
}

/** What a log says of the time since the agent was last registered. */
interface Story {
  /** The log shows a registration. */
  wasRegistered: boolean;
  /** The log ends with the agent registered. */
  isRegistered: boolean;
  /** The last reason why it is not. */
  failure?: SlipwayError;
  /** How many times it has failed. */
  failures: number;
  /** What PipeOps last said in this run of the agent, which is a refusal only while it waits to be registered. */
  refusal?: string;
}

export function storyIn(log: string): Story {
  const story: Story = { wasRegistered: false, isRegistered: false, failures: 0 };
  let [output, isExplained] = ['', false];
  const failWith = (failure: SlipwayError | undefined): void => {
    Object.assign(story, { failure, isRegistered: false, failures: story.failures + 1 });
    isExplained = true;
  };
  for (const line of log.split('\n')) {
    const { msg, error = '', supervisor } = parseJson<LogEntry>(line) ?? {};
    const says = (text: string): boolean => typeof msg === 'string' && msg.includes(text);
    if (supervisor === 'registered' || says('Cluster registered successfully') || says('Reconnected successfully')) {
      Object.assign(story, { wasRegistered: true, isRegistered: true, failures: 0 });
      [story.failure, story.refusal, isExplained] = [undefined, undefined, false];
    } else if (supervisor) {
      if (supervisor === 'exited' && !isExplained) failWith(crashed(output));
      [story.isRegistered, story.refusal, output, isExplained] = [false, undefined, '', false];
    } else if (says('Non-retryable auth error')) {
      failWith(tokenRefused(error, true));
    } else if (says('Failed to create control plane client') || says('Reconnection failed')) {
      failWith(dialFailure(error, story.wasRegistered));
    } else if (says('Attempting to reconnect')) {
      story.isRegistered = false;
    } else if (says('Error message from control plane')) {
      story.refusal = error;
    } else if (says('Agent stopped with error')) {
      if (error.includes('connect to gateway')) failWith(dialFailure(error, story.wasRegistered));
      else if (story.refusal) failWith(refusalOf(story.refusal));
      else failWith(error.includes('timed out') ? unanswered(error) : crashed(error));
    } else output = `${output}\n${line}`.slice(-2_000);
  }
  return story;
}

/** Undefined where PipeOps only does not know the stored cluster ID, which the agent gets over by itself. */
export function refusalOf(evidence: string): SlipwayError | undefined {
  if (UNKNOWN_CLUSTER.test(evidence)) return undefined;
  const message = 'PipeOps accepted the connection but refused to register the cluster.';
  const fix = `Check the token's workspace and the cluster's name in PipeOps, then run ${AGAIN}.`;
  return new SlipwayError('agent-registration-refused', message, { evidence, fix });
}

export function crashed(log: string): SlipwayError {
  return new SlipwayError('agent-crashed', 'The agent stopped before it registered.', {
    evidence: lastLines(log, 3),
    fix: `Check that --agent-image is the PipeOps agent, fix what it reports, and run ${AGAIN}.`,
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
      ? `The PipeOps gateway answered the agent with status ${status}.`
      : 'The agent cannot reach the PipeOps gateway, which is a different host from the API.';
    const fix = `Let the agent connect out to the gateway directly, in your firewall and DNS. Then run ${AGAIN}.`;
    return new SlipwayError('agent-gateway-unreachable', message, { evidence, fix });
  }
  if (status === '401' || status === '403') return tokenRefused(evidence, hasWorked);
  const message = status
    ? `The PipeOps address answered the agent with status ${status}.`
    : 'The agent cannot reach the PipeOps API.';
  const fix = `Check --api-url, --ca-file, and that the agent may connect out directly, since it uses no proxy. Then run ${AGAIN}.`;
  return new SlipwayError('agent-api-unreachable', message, { evidence, fix });
}

function unanswered(evidence: string): SlipwayError {
  const fix = `Check that --api-url is the PipeOps API, then run ${AGAIN}.`;
  return new SlipwayError('agent-api-unreachable', "PipeOps did not answer the agent's registration.", {
    evidence,
    fix,
  });
}

export function gaveUp(message: string, evidence?: string): SlipwayError {
  const fix = `Run ${AGAIN}, which starts the agent again. With --log-level warn it logs the cause.`;
  return new SlipwayError('agent-gave-up', message, { evidence, fix });
}

/** One of these failures as `status` shows it. `hasWorked` is for settings that are known to have registered. */
export function failureFinding(failure: SlipwayError, hasWorked: boolean, lead = ''): Finding {
  const error = hasWorked && failure.code === 'agent-token-refused' ? tokenRefused(failure.evidence, true) : failure;
  return fail('agent', `${lead}${withEvidence(error)}`, error.fix.replace(AGAIN, '`slipway install`'));
}
