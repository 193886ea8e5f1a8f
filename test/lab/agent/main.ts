// A stand-in for the PipeOps agent: its settings, state, health endpoints, log lines and registration.
import { createServer } from 'node:http';
import { Agent, version } from './agent.ts';
import { readConfig } from './config.ts';

const config = readConfig();
const agent = new Agent(config);

function answer(path: string): [status: number, body: object] {
  const timestamp = new Date().toISOString();
  const link = {
    connected: agent.connected,
    registered: Boolean(agent.clusterId),
    connection_state: agent.state,
  };
  if (path === '/health') return [200, { status: 'healthy', timestamp, version, ...link }];
  if (path === '/version') return [200, { version }];
  if (path !== '/ready') return [404, {}];
  if (!config.truthfulReadiness) return [200, { status: 'ready', timestamp, ...link, mode: 'backward_compatible' }];
  const ready = agent.state === 'connected' && Date.now() - agent.lastHeartbeat < 90_000;
  return [ready ? 200 : 503, { status: ready ? 'ready' : 'not_ready', timestamp, ...link }];
}

async function main() {
  await agent.loadIdentity();
  const server = createServer((request, response) => {
    if (agent.cluster && /^\/(api\/v1|apis)\//.test(request.url)) return agent.cluster.proxy(request, response);
    const [status, body] = answer(String(request.url).split('?')[0]);
    response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body));
  });
  await agent.run(() => server.listen(config.port));
}

for (const signal of ['SIGTERM', 'SIGINT']) process.on(signal, () => process.exit(0));
main().catch((error) => {
  agent.log('error', 'Agent stopped with error', { error: error.message });
  console.error(`Error: ${error.message}\nUsage:\n  pipeops-agent [flags]\n\nError: ${error.message}`);
  process.exit(1);
});
