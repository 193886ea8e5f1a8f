const SUFFIXES = new Map<string, number>([
  ['', 1],
  ['m', 1e-3],
  ...[...'kMGTPE'].map((letter, index): [string, number] => [letter, 1000 ** (index + 1)]),
  ...[...'KMGTPE'].map((letter, index): [string, number] => [`${letter}i`, 1024 ** (index + 1)]),
]);

export const MEBIBYTE = 1024 ** 2;

/** A Kubernetes quantity such as `250m` or `5Gi`, in cores or bytes. One that is missing or malformed is 0. */
export function quantity(text: unknown): number {
  const [, count, suffix = ''] = /^([\d.]+(?:e\d+)?)([a-zA-Z]*)$/.exec(String(text)) ?? [];
  return Number(count) * (SUFFIXES.get(suffix) ?? 0) || 0;
}
