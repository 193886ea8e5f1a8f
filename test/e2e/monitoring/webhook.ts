import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { certificatesLayer } from '../../lab/build/system.ts';
import { type Host, type Lab, waitFor } from '../../lab/index.ts';

const PORT = 8443;
export const NO_ANSWER = 1;

/** It answers as Slack does. While /run/hook/status exists it refuses, with a page that echoes the path. */
const SERVER = `
const fs = require('fs');
const tls = { key: fs.readFileSync('server.key'), cert: fs.readFileSync('server.crt') };
require('https').createServer(tls, async (request, answer) => {
  const body = await require('stream/consumers').text(request);
  const status = body && fs.existsSync('status') && +fs.readFileSync('status');
  if (status === ${NO_ANSWER}) return;
  if (status) return answer.writeHead(status, { location: '/login' }).end('Cannot POST ' + request.url);
  if (body) fs.appendFileSync('received', JSON.stringify({ path: request.url, body: JSON.parse(body) }) + '\\n');
  answer.end('ok');
}).listen(${PORT});`;

/** A webhook on a lab host, behind the lab's private CA. */
export async function startWebhook(lab: Lab, host: Host) {
  for (const name of ['server.key', 'server.crt'])
    await host.write(`/run/hook/${name}`, await readFile(join(await certificatesLayer(), name), 'utf8'));
  await host.write('/run/hook/server.js', SERVER);
  await host.write('/run/hook/received', '');
  await lab.dns.set('hook.lab.test', host.address);
  const origin = `https://hook.lab.test:${PORT}`;
  const start = async () => {
    await host.must('systemd-run --unit hook --collect --working-directory /run/hook node server.js');
    await waitFor(() => host.must(['curl', '-s', '--cacert', '/opt/lab/ca.crt', origin]));
  };
  await start();
  return {
    origin,
    start,
    stop: () => host.must('systemctl stop hook'),
    refuseWith: (status?: number) =>
      status ? host.write('/run/hook/status', `${status}`) : host.must('rm /run/hook/status'),
    received: async () =>
      (await host.read('/run/hook/received'))
        .split('\n')
        .filter(Boolean)
        .map((line) => JSON.parse(line)),
  };
}
