// The stand-in for k3s. Its launcher passes the version first, and serves kubectl, ctr and --version itself.
import { runAgent } from './agent.ts';
import { stopChildren } from './children.ts';
import { loadConfig } from './config.ts';
import { fatal, log } from './log.ts';
import { runServer } from './server.ts';
import { snapshotCommand } from './snapshot-command.ts';
import { tokenCommand } from './token-command.ts';

const [version, command, ...args] = process.argv.slice(2);

function runService(start) {
  const config = loadConfig(command, args, version);
  if (process.getuid() !== 0) fatal(`${command} must run as root, or with --rootless`);
  process.title = `k3s-${command}`;
  for (const signal of ['SIGTERM', 'SIGINT']) process.on(signal, () => stopChildren().then(() => process.exit(0)));
  log.info(`Starting k3s${command === 'agent' ? ' agent' : ''} ${version} (stand-in)`);
  return start(config);
}

const commands = {
  server: () => runService(runServer),
  agent: () => runService(runAgent),
  token: () => tokenCommand(args),
  'etcd-snapshot': () => snapshotCommand(args),
};

process.on('uncaughtException', ({ message }) => fatal(message));
if (!Object.hasOwn(commands, command)) fatal(`No help topic for '${command}'`);
await commands[command]();
