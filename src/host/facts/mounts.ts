import { readFile } from 'node:fs/promises';

export interface Mount {
  /** Where it is mounted. */
  path: string;
  fsType: string;
}

/** The text of /proc/PID/mountinfo, in its order: of two mounts on one path, the later is on top. */
export function parseMounts(text: string): Mount[] {
  return text.split('\n').flatMap((line) => {
    const fields = line.split(' ');
    const separator = fields.indexOf('-', 6);
    if (separator < 0) return [];
    const field = (index: number): string =>
      (fields[index] ?? '').replace(/\\([0-3][0-7]{2})/g, (_, octal) => String.fromCharCode(Number.parseInt(octal, 8)));
    return [{ path: field(4), fsType: field(separator + 1) }];
  });
}

/** Empty on macOS. */
export async function readMounts(): Promise<Mount[]> {
  return process.platform === 'linux' ? parseMounts(await readFile('/proc/self/mountinfo', 'utf8')) : [];
}

export function isWithin(path: string, folder: string): boolean {
  return path === folder || path.startsWith(folder.endsWith('/') ? folder : `${folder}/`);
}

/** The mount that holds a path whose links have been followed. */
export function mountOf(path: string, mounts: Mount[]): Mount | undefined {
  return mounts
    .filter((mount) => isWithin(path, mount.path))
    .sort((a, b) => a.path.length - b.path.length)
    .at(-1);
}
