import { type Machine, rows } from './machine.ts';
import type { Firewall, Opening } from './types.ts';

export const ANYWHERE = '0.0.0.0/0';

type Rule = Opening & { allows: boolean };

/** Read from the firewalls' own files, since each of their commands takes longer than all other detection. */
export function readFirewall(machine: Machine): Firewall | undefined {
  const running = machine.list('/run/systemd/units').includes('invocation:firewalld.service');
  if (running || machine.resolve('/run/firewalld.pid')) {
    return { program: 'firewalld', rules: machine.isRoot ? firewalldRules(machine) : undefined };
  }
  const enabled = /^ENABLED=["']?yes/im.test(machine.read('/etc/ufw/ufw.conf') ?? '');
  const letsAllIn = /^DEFAULT_INPUT_POLICY=["']?ACCEPT/m.test(machine.read('/etc/default/ufw') ?? '');
  if (!enabled || letsAllIn || !machine.has('ufw')) return undefined;
  const rules = machine.read('/etc/ufw/user.rules');
  return { program: 'ufw', rules: rules === undefined ? undefined : ufwRules(rules) };
}

/** Only rules for all incoming traffic count: not those for one interface, destination or source port. */
function ufwRules(text: string): Rule[] {
  return rows(text).flatMap(([, marker, , action = '', protocol, port, to, sourcePort, from = '', direction]) =>
    marker === 'tuple' && !action.startsWith('route:') && to === ANYWHERE && sourcePort === 'any' && direction === 'in'
      ? [rule(/^(allow|limit)/.test(action), from, port, protocol)]
      : [],
  );
}

function firewalldRules(machine: Machine): Rule[] {
  const attribute = (xml: string, tag: string, name: string) =>
    new RegExp(`<${tag} [^>]*\\b${name}="([^"]+)"`).exec(xml)?.[1];
  return machine
    .list('/etc/firewalld/zones')
    .filter((file) => file.endsWith('.xml'))
    .flatMap((file) => {
      const zone = machine.read(`/etc/firewalld/zones/${file}`) ?? '';
      const elements = zone.match(/<rule\b.*?<\/rule>|<source [^>]*>/gs) ?? [];
      return elements.flatMap((xml) => {
        const from = attribute(xml, 'source', 'address');
        const port = attribute(xml, 'port', 'port');
        if (xml.startsWith('<source')) return from && file === 'trusted.xml' ? [rule(true, from)] : [];
        return port ? [rule(xml.includes('<accept'), from ?? ANYWHERE, port, attribute(xml, 'port', 'protocol'))] : [];
      });
    });
}

function rule(allows: boolean, from: string, port = 'any', protocol = 'any'): Rule {
  return {
    allows,
    from: from.includes('/') ? from : `${from}/32`,
    // A list or range of ports becomes 0, which covers nothing.
    port: port === 'any' ? undefined : Number(port) || 0,
    protocol: protocol === 'any' ? undefined : (protocol as Opening['protocol']),
  };
}
