// k3s accepts node addresses and cluster ranges as comma-separated lists, with at most one item for each IP family.

export type Family = 'IPv4' | 'IPv6';

export const listOf = (joined: string | undefined): string[] => joined?.split(',').filter(Boolean) ?? [];

/** Returns the IP family of an address or a range. */
export const familyOf = (item: string): Family => (item.includes(':') ? 'IPv6' : 'IPv4');

export const familiesOf = (joined: string | undefined): Family[] => listOf(joined).map(familyOf);

export function inFamily(joined: string | undefined, family: Family | undefined): string | undefined {
  return listOf(joined).find((item) => familyOf(item) === family);
}

/** What each value of --ip-family stands for. */
export const IP_FAMILIES: Record<'ipv4' | 'ipv6' | 'dual', Family[]> = {
  ipv4: ['IPv4'],
  ipv6: ['IPv6'],
  dual: ['IPv4', 'IPv6'],
};

/** A route to this range is a default route, and a firewall rule for it matches every source. */
export const ANYWHERE: Record<Family, string> = { IPv4: '0.0.0.0/0', IPv6: '::/0' };

export const isAnywhere = (range: string): boolean => range === ANYWHERE[familyOf(range)];

export function asRange(text: string): string {
  return text.includes('/') ? text : `${text}/${familyOf(text) === 'IPv4' ? 32 : 128}`;
}

export const prefixOf = (range: string): number => Number(asRange(range).split('/')[1]);
