import { spawnSync } from 'node:child_process';
import { Command } from 'commander';
import { whyNoLab } from './availability.ts';
import { attachLab, buildLab, startLab } from './lab.ts';
import { packRelease } from './mirror/release.ts';
import { sweep } from './sandbox.ts';

type Entry = { user: string; settings?: boolean };

async function enter(labName: string, hostName: string, command: string[], entry: Entry, terminal = false) {
  const lab = await attachLab(labName);
  const host = (await lab.hosts()).find(({ name }) => name === hostName);
  if (!host) throw new Error(`The lab "${labName}" has no host named "${hostName}"`);
  const env = { ...(entry.settings ? lab.settings : {}), TERM: terminal ? 'xterm-256color' : undefined };
  const [program, ...args] = host.commandLine(command, { user: entry.user, env }, terminal ? ['--tty'] : []);
  process.exitCode = spawnSync(program, args, { stdio: 'inherit' }).status ?? 1;
}

const cli = new Command('cli.ts').description('Labs that stay up between commands').enablePositionalOptions();
const entering = (usage: string) =>
  cli
    .command(usage)
    .option('-u, --user <name>', 'root, dev or guest', 'root')
    .option('-s, --settings', "put the lab's settings in the environment");

cli.command('build').description('build everything that is not cached yet').action(buildLab);
cli
  .command('up <lab>')
  .description('start a lab, with its services')
  .action(async (name) => void (await startLab({ name })));
cli
  .command('host <lab> <host>')
  .description('boot a host, and print its address')
  .option('--docker', 'with Docker and the kind node image')
  .option('--memory-mb <n>', 'limit its memory', Number)
  .option('--cpus <n>', 'limit its CPU time', Number)
  .option('--second-nic [address]', 'add eth1')
  .action(async (lab, name, options) => console.log((await (await attachLab(lab)).host(name, options)).address));
entering('exec <lab> <host> <command...>')
  .description('run a program in a host; options go before <lab>')
  .passThroughOptions()
  .action((lab, host, command, entry) => enter(lab, host, command, entry));
entering('shell <lab> <host>')
  .description('open a shell in a host')
  .action((lab, host, entry) => enter(lab, host, ['bash', '--login'], entry, process.stdin.isTTY));
cli
  .command('down <lab> [host]')
  .description('destroy a lab, or one of its hosts')
  .action(async (labName, hostName) => {
    const lab = await attachLab(labName);
    if (!hostName) return lab.close();
    for (const host of await lab.hosts()) if (host.name === hostName) await host.destroy();
  });
cli
  .command('clean')
  .description('remove what killed labs left behind')
  .action(async () => {
    for (const directory of await sweep()) console.log(`removed ${directory}`);
  });
cli
  .command('check')
  .description('fail, with the reason, if no lab can run here')
  .action(() => {});

cli
  .command('pack')
  .description('pack the binary under test as a release, and print the directory')
  .action(async () => console.log(await packRelease()));
cli
  .command('cluster <lab> <host>')
  .description('boot a host with a cluster that Slipway did not make')
  .action(async (lab, name) => console.log((await (await attachLab(lab)).cluster(name)).kubeconfig));

cli.hook('preAction', () => {
  const reason = whyNoLab();
  if (reason) throw new Error(reason);
});
await cli.parseAsync().catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
process.exit();
