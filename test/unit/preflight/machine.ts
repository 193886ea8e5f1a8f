import { completeSettings } from '../../../src/distros/complete.ts';
import { gatherFacts } from '../../../src/host/facts/gather.ts';
import type { Machine } from '../../../src/host/facts/machine.ts';
import type { Situation } from '../../../src/preflight/check.ts';
import { report } from '../../../src/preflight/host.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

/** A host as plain data. A file or program set to undefined is absent. */
export type Fixture = Partial<Pick<Machine, 'os' | 'arch' | 'hostname' | 'kernelRelease' | 'env' | 'cpus' | 'user'>> & {
  isRoot?: boolean;
  groups?: number[];
  memoryMb?: number;
  /** `eth0 10.0.0.5/24` */
  addresses?: string[];
  files?: Record<string, string | undefined>;
  /** By the start of the command line. */
  programs?: Record<string, { code?: number; stdout?: string; stderr?: string } | undefined>;
  /** Total and free GB, by path; `*` for any other. */
  disks?: Record<string, [number, number]>;
  inodes?: { total: number; free: number };
};

/** Later fixtures win. */
export function merge(...fixtures: Fixture[]): Fixture {
  const all = (key: string) => Object.assign({}, ...fixtures.map((fixture) => fixture[key]));
  return Object.assign({}, ...fixtures, { files: all('files'), programs: all('programs'), disks: all('disks') });
}

export function machineOf({ files = {}, programs = {}, disks = {}, ...fixture }: Fixture): Machine {
  const paths = Object.keys(files).filter((path) => files[path] !== undefined);
  const list = (directory: string) => [
    ...new Set(
      paths
        .filter((path) => path.startsWith(`${directory}/`))
        .map((path) => path.slice(directory.length).split('/')[1]),
    ),
  ];
  const commands = Object.keys(programs).filter((command) => programs[command]);
  return {
    os: 'linux',
    arch: 'amd64',
    hostname: 'web-1',
    kernelRelease: '6.8.0-51-generic',
    env: {},
    isRoot: true,
    groups: [],
    user: { name: 'root', uid: 0, gid: 0, home: '/root' },
    stateDirectory: '/var/lib/slipway',
    cpus: 4,
    ...fixture,
    memoryMb: async () => fixture.memoryMb ?? 7900,
    addresses: () =>
      (fixture.addresses ?? []).map((text) => {
        const [name, address, prefix] = text.split(/[ /]/);
        return { interface: name, address, prefix: Number(prefix) };
      }),
    read: (path) => files[path],
    list,
    resolve: (path) => (paths.includes(path) || list(path).length > 0 ? path : undefined),
    linkTarget: (path) => files[path],
    isWritable: () => true,
    stat: () => undefined,
    space(path) {
      const [total, free] = disks[path] ?? disks['*'];
      return { totalMb: total * 1024, freeMb: free * 1024, inodes: fixture.inodes };
    },
    has: (program) => commands.some((command) => command.split(' ')[0] === program),
    async run(argv) {
      const command = commands.find((start) => argv.join(' ').startsWith(start));
      return command ? { code: 0, stdout: '', stderr: '', ...programs[command] } : undefined;
    },
  };
}

export const factsOf = (...fixtures: Fixture[]) => gatherFacts(resolveSettings(), machineOf(merge(...fixtures)));

/** /proc/net/route, from lines such as `10.0.0.0/24 eth0`. */
export function routes(...lines: string[]): Fixture {
  const hex = (bytes: Buffer) => bytes.reverse().toString('hex').toUpperCase();
  const rows = lines.map((line) => {
    const [address, prefix, name, metric = '0'] = line.split(/[ /]/);
    const mask = Buffer.alloc(4);
    mask.writeUInt32BE(2 ** 32 - 2 ** (32 - Number(prefix)));
    return [name, hex(Buffer.from(address.split('.').map(Number))), '00000000', '0001', 0, 0, metric, hex(mask)].join(
      '\t',
    );
  });
  return { files: { '/proc/net/route': ['Iface\tDestination\tGateway\tFlags', ...rows, ''].join('\n') } };
}

/** Detects a fixture, completes the settings and checks it, as `slipway check` does. */
export async function check(fixture: Fixture, given = {}, more: Partial<Situation> = {}) {
  const facts = await factsOf(fixture);
  const type = more.type ?? 'k3s';
  const settings = completeSettings(type, resolveSettings(given), facts);
  const situation = { type, role: 'server' as const, facts, settings, present: false, monitoring: false, probes: {} };
  const { findings, fixes } = report({ ...situation, ...more });
  return {
    facts,
    settings,
    findings,
    fixes,
    finding: Object.fromEntries(findings.map((finding) => [finding.id, finding])),
    failed: findings.filter(({ level }) => level === 'fail').map(({ id }) => id),
  };
}
