import { ANYWHERE, asRange, isAnywhere } from './families.ts';
import { type Machine, rows } from './machine.ts';
import type { Firewall, Opening } from './types.ts';

type Rule = Opening & { allows: boolean };

/**
 * Reads the firewall's configuration files, because each firewall command takes longer than all other detection
 * together.
 */
export function readFirewall(machine: Machine): Firewall | undefined {
  const running = machine.list('/run/systemd/units').includes('invocation:firewalld.service');
  if (running || machine.resolve('/run/firewalld.pid')) {
    return { program: 'firewalld', rules: machine.isRoot ? firewalldRules(machine) : undefined };
  }
  const enabled = /^ENABLED=["']?yes/im.test(machine.read('/etc/ufw/ufw.conf') ?? '');
  const letsAllIn = /^DEFAULT_INPUT_POLICY=["']?ACCEPT/m.test(machine.read('/etc/default/ufw') ?? '');
  if (!enabled || letsAllIn || !machine.has('ufw')) return undefined;
  const rules = machine.read('/etc/ufw/user.rules');
  const rules6 = machine.read('/etc/ufw/user6.rules') ?? '';
  return { program: 'ufw', rules: rules === undefined ? undefined : ufwRules(`${rules}\n${rules6}`) };
}

/** Returns the plain iptables rule that rejects all other incoming traffic, unless another rule accepts a k3s port. */
export async function readClosingRule(machine: Machine): Promise<string | undefined> {
  const saved = machine.isRoot ? await machine.run(['iptables-save']) : undefined;
  const filter = /^\*filter$.*?^COMMIT$/ms.exec(saved?.stdout ?? '')?.[0] ?? '';
  if (/\b(6443|8472|10250|51820)\b.* -j ACCEPT$/m.test(filter)) return undefined;
  return /^(:INPUT DROP|-A INPUT -j (REJECT|DROP))\b/m.exec(filter)?.[0];
}

/** Only rules for all incoming traffic are used. Rules for one interface, destination or source port are ignored. */
function ufwRules(text: string): Rule[] {
  return rows(text).flatMap(([, marker, , action = '', protocol, port, to = '', sourcePort, from = '', direction]) =>
    marker === 'tuple' && !action.startsWith('route:') && isAnywhere(to) && sourcePort === 'any' && direction === 'in'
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
        const family = attribute(xml, 'rule', 'family');
        const anywhere = [family === 'ipv6' ? [] : ANYWHERE.IPv4, family === 'ipv4' ? [] : ANYWHERE.IPv6].flat();
        const sources = port ? [from ?? anywhere].flat() : [];
        return sources.map((source) => rule(xml.includes('<accept'), source, port, attribute(xml, 'port', 'protocol')));
      });
    });
}

function rule(allows: boolean, from: string, port = 'any', protocol = 'any'): Rule {
  return {
    allows,
    from: asRange(from),
    // A list or range of ports becomes 0, which matches no port.
    port: port === 'any' ? undefined : Number(port) || 0,
    protocol: protocol === 'any' ? undefined : (protocol as Opening['protocol']),
  };
}
