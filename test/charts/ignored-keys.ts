import pLimit from 'p-limit';
import { isMap, mergeValues } from '../../src/engine/values.ts';

const leavesOf = (values, path = []) =>
  Object.entries(values).flatMap(([key, value]) => {
    if (value === undefined) return [];
    return isMap(value) ? leavesOf(value, [...path, key]) : [{ path: [...path, key], value }];
  });

/** JSON drops a key with this value, which leaves the chart's default in force. */
const LEFT_OUT = Symbol();

/** Another value of the same sort, so that a schema is less likely to refuse it. */
function other(value) {
  if (typeof value === 'boolean') return !value;
  if (typeof value === 'number') return value + 1;
  if (Array.isArray(value)) return [...value, ...value];
  return /^\d/.test(value) ? `1${value}` : `${value}x`;
}

/**
 * Helm accepts any key in silence, so each is changed, then left out:
 * a chart that reads it renders something else, or refuses.
 * A key is tried in the first release that has it.
 */
export async function ignoredKeys(releases, render) {
  const seen = new Set();
  const ignored = [];
  for (const release of releases) {
    const leaves = leavesOf(mergeValues(release.values)).filter(({ path }) => !seen.has(path.join('.')));
    if (leaves.length === 0) continue;
    const original = await render(release);
    if (original !== (await render(release))) throw new Error(`${release.name} renders differently each time`);
    await pLimit(2).map(leaves, async ({ path, value }) => {
      seen.add(path.join('.'));
      const matters = async (replacement) => {
        const change = path.reduceRight((inner, key) => ({ [key]: inner }), replacement);
        const changed = await render({ ...release, values: [...release.values, change] }).catch((error) => {
          if (error.code !== 'helm-failed') throw error;
        });
        return changed !== original;
      };
      if (!(await matters(other(value))) && !(await matters(LEFT_OUT))) ignored.push(path.join('.'));
    });
  }
  return { tried: seen.size, ignored };
}
