import { readFile } from 'node:fs/promises';
import { isRoot } from './paths.ts';

/**
 * Returns the user's values of these variables. sudo removes them for its child, but the sudo process still has them.
 */
export async function usersVariables(names: string[]): Promise<Record<string, string>> {
  let variables = Object.entries(process.env);
  for (let pid = process.ppid; isRoot() && pid > 1 && variables.some(([name]) => name === 'SUDO_UID'); ) {
    const read = (file: string): Promise<string> => readFile(`/proc/${pid}/${file}`, 'utf8').catch(() => '');
    const [environment, status] = await Promise.all([read('environ'), read('status')]);
    variables = environment.split('\0').map((entry) => entry.split(/=(.*)/s) as [string, string]);
    pid = Number(/^PPid:\s*(\d+)/m.exec(status)?.[1]);
  }
  const all = { ...Object.fromEntries(variables), ...process.env };
  return Object.fromEntries(names.flatMap((name) => (all[name] ? [[name, all[name]]] : [])));
}
