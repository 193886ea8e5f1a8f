import type { StepContext } from '../../engine/step.ts';
import { commandFailed, commandLine, exec, run, which } from '../../host/exec.ts';
import { ANYWHERE } from '../../host/facts/firewall.ts';
import type { Firewall, Opening } from '../../host/facts/types.ts';
import { listed } from '../check.ts';
import type { Fix, Undo } from './fix.ts';

export function describeOpening({ from, port, protocol }: Opening): string {
  return `${port ? `${port}/${protocol}` : 'all traffic'} from ${from === ANYWHERE ? 'anywhere' : from}`;
}

export function openFirewall(program: Firewall['program'], openings: Opening[], nodeInterface = ''): Fix {
  const commands =
    program === 'ufw'
      ? openings.map((opening) => ['ufw', ...ufwRule(opening)])
      : [
          ...openings.map((each) => ['firewall-cmd', '--permanent', ...firewalldArgs('add', firewalldRule(each))]),
          ['firewall-cmd', '--reload'],
        ];
  return {
    does: `Allow in ${program}: ${listed(openings.map(describeOpening))}`,
    command: commands.map(commandLine).join(' && '),
    async apply(context) {
      for (const opening of openings) {
        await (program === 'ufw' ? addToUfw(opening, context) : addToFirewalld(opening, nodeInterface, context));
      }
    },
  };
}

function ufwRule({ from, port, protocol = 'tcp' }: Opening): string[] {
  return ['allow', 'from', from, 'to', 'any', ...(port ? ['port', String(port), 'proto', protocol] : [])];
}

async function addToUfw(opening: Opening, { receipt, signal }: StepContext): Promise<void> {
  const rule = ufwRule(opening);
  await receipt.record({ kind: 'ufw-rule', id: describeOpening(opening), scope: 'host', details: { rule } });
  await run(['ufw', ...rule, 'comment', 'slipway'], { signal });
}

export const undoUfwRule: Undo = {
  kind: 'ufw-rule',
  title: (rules) => `Remove from ufw: ${listed(rules)}`,
  async undo({ details = {} }, { signal }) {
    if (which('ufw')) await run(['ufw', 'delete', ...(details.rule as string[])], { signal });
  },
};

type FirewalldRule = { zone?: string; type: string; value: string };

function firewalldRule({ from, port, protocol }: Opening, zone?: string): FirewalldRule {
  if (!port) return { zone: 'trusted', type: 'source', value: from };
  const value = `rule family="ipv4" source address="${from}" port port="${port}" protocol="${protocol}" accept`;
  return { zone, type: 'rich-rule', value };
}

function firewalldArgs(verb: 'add' | 'remove', { zone, type, value }: FirewalldRule): string[] {
  return [...(zone ? [`--zone=${zone}`] : []), `--${verb}-${type}=${value}`];
}

/** To the saved and the running rules both, since a reload would drop what others added to the running ones. */
async function addToFirewalld(opening: Opening, nodeInterface: string, context: StepContext): Promise<void> {
  const { receipt, signal } = context;
  const bound = await exec(['firewall-cmd', `--get-zone-of-interface=${nodeInterface}`], { signal });
  const zone = bound.code === 0 ? bound.stdout : await run(['firewall-cmd', '--get-default-zone'], { signal });
  const rule = firewalldRule(opening, zone.trim());
  await receipt.record({ kind: 'firewalld-rule', id: describeOpening(opening), scope: 'host', details: { rule } });
  // The saved rules come last, since the check reads those.
  await run(['firewall-cmd', ...firewalldArgs('add', rule)], { signal });
  await run(['firewall-cmd', '--permanent', ...firewalldArgs('add', rule)], { signal });
}

const FIREWALLD_NOT_RUNNING = 252;

export const undoFirewalldRule: Undo = {
  kind: 'firewalld-rule',
  title: (rules) => `Remove from firewalld: ${listed(rules)}`,
  async undo({ details = {} }, { signal }) {
    if (!which('firewall-cmd')) return;
    const removal = firewalldArgs('remove', details.rule as FirewalldRule);
    const running = ['firewall-cmd', ...removal];
    const result = await exec(running, { signal });
    if (result.code !== 0 && result.code !== FIREWALLD_NOT_RUNNING) throw commandFailed(running, result);
    const saved = result.code === 0 ? ['firewall-cmd', '--permanent'] : ['firewall-offline-cmd'];
    await run([...saved, ...removal], { signal });
  },
};
