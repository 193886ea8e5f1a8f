// What a seed stands for: a setup, and a stream of operations from which a sequence takes those that apply.
import fc from 'fast-check';

export type Machine = 'server' | 'worker';

const WEIGHTS = {
  install: 12,
  fresh: 9,
  keep: 12,
  remove: 4,
  purge: 8,
  'remove-agent': 1,
  'keep-agent': 1,
  backup: 14,
  restore: 20,
  upgrade: 3,
  claim: 5,
  write: 40,
  delete: 6,
  reboot: 2,
};
export type Kind = keyof typeof WEIGHTS;

/** The `own` ones are directories of the user. The other hand-made ones lie where a removal destroys them. */
const LAYOUTS = ['provisioned', 'on-worker', 'host-path', 'local', 'shared', 'nested', 'own', 'own-in-k3s'] as const;
export type Layout = (typeof LAYOUTS)[number] | 'with-pod';

const chance = (inTen: number) => fc.nat(9).map((drawn) => drawn < inTen);

const kill = fc.record({
  signal: fc.constantFrom('KILL', 'KILL', 'INT'),
  isInDataStep: chance(9),
  step: fc.nat(999),
  /** Seconds after the step's start, or its end. */
  when: fc.constantFrom(0, 0, 0.02, 0.2, 1, 'end', 'end'),
  thenReboots: chance(7),
});
export type Kill = typeof kill extends fc.Arbitrary<infer T> ? T : never;

const operation = fc.record({
  kind: fc.oneof(
    ...Object.entries(WEIGHTS).map(([kind, weight]) => ({ arbitrary: fc.constant(kind as Kind), weight })),
  ),
  on: fc.constantFrom<Machine[]>('server', 'worker'),
  /** Chooses among the backups, the kept sets or the claims that are there when its turn comes. */
  pick: fc.nat(999),
  /** Whether it also runs where it has little to do. */
  isEager: chance(2),
  layouts: fc.subarray([...LAYOUTS], { minLength: 4 }),
  kill: fc.option(kill, { freq: 3, nil: undefined }),
});
export type Operation = typeof operation extends fc.Arbitrary<infer T> ? T : never;

/** The distribution follows from the number, so that any twenty seeds in a row have both, with and without a worker. */
export function draw(seed: number) {
  const choices = fc.record({ commands: fc.integer({ min: 5, max: 7 }), reboots: chance(5), hasOwnInK3s: chance(3) });
  const whole = fc.tuple(choices, fc.array(operation, { minLength: 2000, maxLength: 2000 }));
  const [[drawn, operations]] = fc.sample(whole, { seed, numRuns: 1, unbiased: true });
  const type = seed % 10 === 0 ? 'kind' : 'k3s';
  const hasWorker = type === 'kind' ? seed % 20 === 0 : seed % 6 === 5;
  const joins = type === 'k3s' && hasWorker;
  const commands = drawn.commands + (joins ? 2 : 0);
  const creations = type === 'kind' || hasWorker ? 2 : 3;
  return { setup: { ...drawn, seed, type, hasWorker, joins, commands, creations }, operations };
}
export type Setup = ReturnType<typeof draw>['setup'];

const DATA_STEP = /^(data\.|restore\.|cluster\.(stop|delete)$|(upgrade\.)?backup|k3s\.replace$)/;
/** These move the bytes, so they count four times. */
const MOVING_STEP = /^(data\.(rescue|reattach)|restore\.data)$/;

export function stepToKill({ isInDataStep, step }: Kill, planned: string[]): string | undefined {
  const onData = planned.flatMap((id) => Array(MOVING_STEP.test(id) ? 4 : Number(DATA_STEP.test(id))).fill(id));
  const among = isInDataStep ? onData : planned;
  return among[step % among.length];
}

/** Goes by the words, since a command may also come from Slipway's advice. */
export function kindOf(line: string): Kind {
  const [first] = line.split(' ');
  if (first === 'install' || first === 'join-worker') return line.includes('--fresh') ? 'fresh' : 'install';
  if (first !== 'uninstall') return first === 'data' ? 'purge' : (first as Kind);
  const kind = / (--keep-data|-d)\b/.test(line) ? 'keep' : 'remove';
  return / (--uninstall-(k3s|cluster)|-k)\b/.test(line) ? kind : `${kind}-agent`;
}

export const isOneOf = (kind: Kind | undefined, ...kinds: Kind[]) => kinds.some((each) => each === kind);
