import type { Host, RunOptions } from '../lab/index.ts';

export type Row = { work: string; slipway: number; baseline: number; target?: number; note?: string };

export const median = (values: number[]) => values.toSorted((a, b) => a - b)[Math.floor(values.length / 2)];

/** Returns the seconds that a script takes. It is timed inside the host, so that entering the host is not counted. */
export async function seconds(host: Host, script: string, options?: RunOptions) {
  const clock = await host.must(`started=$EPOCHREALTIME; { ${script}\n} >&2; echo $started $EPOCHREALTIME`, options);
  const [started, ended] = clock.split(' ').map(Number);
  return ended - started;
}

/**
 * Returns the median result of each contender. They run alternately, so that a slow period affects all of them equally.
 */
export async function inTurn<Name extends string>(rounds: number, contenders: Record<Name, () => Promise<number>>) {
  const times = Object.entries<() => Promise<number>>(contenders).map(([name, run]) => ({
    name,
    run,
    all: [] as number[],
  }));
  for (let round = 0; round < rounds; round++) for (const { run, all } of times) all.push(await run());
  return Object.fromEntries(times.map(({ name, all }) => [name, median(all)])) as Record<Name, number>;
}
