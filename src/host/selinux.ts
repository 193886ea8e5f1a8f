import { run } from './exec.ts';
import { readText, writeAtomically } from './files.ts';

/**
 * The file of local SELinux path equivalences. Each equivalence gives one path the labels that the policy defines for
 * another. Slipway edits the file itself, because minimal hosts do not have `semanage fcontext --equal`.
 */
async function equivalenceFile(): Promise<string> {
  const config = (await readText('/etc/selinux/config')) ?? '';
  const policy = /^\s*SELINUXTYPE\s*=\s*(\S+)/im.exec(config)?.[1] ?? 'targeted';
  return `/etc/selinux/${policy}/contexts/files/file_contexts.subs`;
}

const linesOf = async (file: string): Promise<string[]> => (await readText(file))?.split('\n').filter(Boolean) ?? [];
const fieldsOf = (line: string): string[] => line.trim().split(/\s+/);

/** Whether a path, or a directory above it, has an equivalence already. */
export async function hasEquivalence(path: string): Promise<boolean> {
  return (await linesOf(await equivalenceFile())).some((line) => `${path}/`.startsWith(`${fieldsOf(line)[0]}/`));
}

export async function addEquivalence(path: string, like: string): Promise<void> {
  const file = await equivalenceFile();
  await save(file, [...(await linesOf(file)), `${path} ${like}`]);
}

export async function removeEquivalence(path: string, like: string): Promise<void> {
  const file = await equivalenceFile();
  const lines = await linesOf(file);
  const others = lines.filter((line) => fieldsOf(line).join(' ') !== `${path} ${like}`);
  if (others.length < lines.length) await save(file, others);
}

function save(file: string, lines: string[]): Promise<void> {
  return writeAtomically(file, lines.map((line) => `${line}\n`).join(''), { mode: 0o644 });
}

/** Whether these paths have the labels that the policy defines. Their contents and missing paths are not checked. */
export async function haveTheirLabels(paths: string[], signal: AbortSignal): Promise<boolean> {
  return !(await run(['restorecon', '-i', '-n', '-v', ...paths], { signal, env: { LC_ALL: 'C' } })).includes(
    'Would relabel',
  );
}

/** `reset` also removes the MCS categories that restrict files to one container. */
export async function relabel(paths: string[], { reset = false }, signal: AbortSignal): Promise<void> {
  await run(['restorecon', '-i', '-R', ...(reset ? ['-F'] : []), ...paths], { signal });
}
