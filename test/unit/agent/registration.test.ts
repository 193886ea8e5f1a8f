// The lines are those that the agent and its supervisor write.
import { expect, test } from 'vitest';
import { summariseLog } from '../../../src/agent/log.ts';
import { registrationShownBy } from '../../../src/agent/registration.ts';

const line = (msg: string, error?: string) => JSON.stringify({ error, level: 'warning', msg });
const supervisor = (event: string) => JSON.stringify({ level: 'warning', msg: 'a note', supervisor: event });
const firstDial = (why: string) =>
  line(
    'Failed to create control plane client',
    `failed to connect via WebSocket: failed to connect to WebSocket${why}`,
  );
const stopped = (why: string) =>
  line('Agent stopped with error', `failed to register agent with control plane: ${why}`);
const REGISTERED = line('✓ Cluster registered successfully');
const said = (error: string) => line('Error message from control plane', error);

const STANDALONE = { connected: false, registered: false, connection_state: 'connected' };
const CUT_OFF = { ...STANDALONE, registered: true };
const REGISTERING = { connected: true, registered: true, connection_state: 'connecting' };

function shown(health: object | undefined, ...lines: string[]) {
  const link = registrationShownBy(health, lines.join('\n'), false);
  return link.state === 'failed' ? `${link.error.code}: ${link.error.message}` : link.detail;
}

test('each state has its own message', () => {
  const unauthorized = ' (status 401): websocket: bad handshake';
  expect(shown(STANDALONE, firstDial(unauthorized))).toBe('agent-token-refused: PipeOps refused the token.');
  expect(shown(STANDALONE, REGISTERED, line('Non-retryable auth error during reconnect', unauthorized))).toMatch(
    /no longer accepts/,
  );
  expect(shown(STANDALONE, firstDial(': dial tcp: i/o timeout'))).toMatch(/^agent-api-unreachable/);
  expect(
    shown(undefined, stopped('failed to connect to gateway: dial tcp: i/o timeout'), 'Usage:', supervisor('exited')),
  ).toMatch(/^agent-gateway-unreachable/);
  expect(shown(undefined, stopped('registration timed out'), supervisor('exited'))).toMatch(/did not respond/);
  expect(shown(REGISTERING, said('quota exceeded'))).toMatch(/^agent-registration-refused/);
  expect(shown(undefined, 'Error: unknown flag: --x', supervisor('exited'))).toMatch(/^agent-crashed/);
  expect(shown(CUT_OFF)).toMatch(/lost its connection/);
  expect(shown(STANDALONE)).toMatch(/^agent-gave-up.*log level/);
});

test('an old or temporary error from PipeOps is not a refusal', () => {
  expect(shown(CUT_OFF, REGISTERED, said('bad heartbeat'))).toMatch(/lost its connection/);
  expect(shown(REGISTERING, said('cluster not found'))).toBe('The agent is registering');
  expect(shown(undefined, said('cluster not found'), stopped('registration timed out'), supervisor('exited'))).toBe(
    'The agent is starting',
  );
});

test('a failure is forgotten once the agent gets further', () => {
  const failed = [firstDial(': no such host'), supervisor('stuck')];
  expect(shown(REGISTERING, ...failed)).toBe('The agent is registering');
  expect(shown(CUT_OFF, ...failed, supervisor('registered'))).toMatch(/lost its connection/);
});

test('where only the log can be read, a lost connection is not mistaken for a registration', () => {
  const lost = [REGISTERED, line('Attempting to reconnect to WebSocket')];
  expect(summariseLog(lost.join('\n')).isRegistered).toBe(false);
  expect(summariseLog([...lost, line('✓ Reconnected successfully to WebSocket')].join('\n')).isRegistered).toBe(true);
});
