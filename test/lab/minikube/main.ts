// The stand-in for minikube. The real binary validates the flags, and handles the commands that need no cluster.
import { spawnSync } from 'node:child_process';
import { parseOptions } from '../k3d/options.ts';
import { GENERAL, ON_PROFILE, ON_RUNNING_PROFILE } from './commands.ts';
import { exit, loadProfile, states } from './profile.ts';
import { start } from './start.ts';

const REAL = '/opt/lab/bin/minikube';
const GLOBAL_FLAGS =
  'profile/p user v/v bootstrapper/b log_dir log_file alsologtostderr? logtostderr? rootless? skip-audit?';
const COMMANDS = { start, ...GENERAL, ...ON_PROFILE, ...ON_RUNNING_PROFILE };
const args = process.argv.slice(2);

const handOver = () => process.exit(spawnSync(REAL, args, { stdio: 'inherit' }).status);

/** The command's flags, read from the help that the real parser prints once it has accepted them all. */
function realFlags() {
  const end = args.includes('--') ? args.indexOf('--') : args.length;
  const { status, stdout, stderr } = spawnSync(REAL, [...args.slice(0, end), '--help'], { encoding: 'utf8' });
  if (status !== 0) {
    process.stderr.write(stderr);
    process.exit(status);
  }
  const kind = (name, value) =>
    /^(true|false):/.test(value) ? '?' : /^\[/.test(value) || name === 'extra-config' ? '*' : '';
  const flags = [...stdout.matchAll(/^ +(?:-(\w), )?--([\w-]+)=(.*)$/gm)];
  return flags.map(([, short, name, value]) => `${name}${short ? `/${short}` : ''}${kind(name, value)}`).join(' ');
}

async function main() {
  if (!args.length || args.includes('--help') || args.includes('-h') || args[0] === 'version') handOver();
  const { flags, operands } = parseOptions(args, `${GLOBAL_FLAGS} vm-driver ${realFlags()}`);
  const command = [operands.slice(0, 2).join(' '), operands[0]].find((words) => Object.hasOwn(COMMANDS, words));
  if (!command) exit('MK_USAGE', `the lab's stand-in does not imitate "minikube ${operands.join(' ')}"`);
  const name = flags.profile ?? process.env.MINIKUBE_PROFILE ?? 'minikube';
  const profile = loadProfile(name);
  if (!profile && (ON_PROFILE[command] || ON_RUNNING_PROFILE[command])) handOver();
  if (ON_RUNNING_PROFILE[command] && states(profile)[0].state !== 'Running') {
    console.log(`* The control-plane node ${name} host is not running: state=Stopped`);
    process.exit(83);
  }
  await COMMANDS[command]({ name, profile, flags, operands: operands.slice(command.split(' ').length) });
}

await main().catch(({ message }) => exit('GUEST_START', message));
