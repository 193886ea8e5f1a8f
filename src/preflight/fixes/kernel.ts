import { writeFile } from 'node:fs/promises';
import type { Receipt } from '../../engine/receipt.ts';
import { run, shellQuote } from '../../host/exec.ts';
import { sysctlPath } from '../../host/facts/kernel.ts';
import type { Kernel } from '../../host/facts/types.ts';
import { readText, writeAtomically } from '../../host/files.ts';
import { listed } from '../check.ts';
import type { Fix, Undo } from './fix.ts';

const USUAL_FILE = '90-slipway.conf';

const readSysctl = async (key: string): Promise<number> => Number(await readText(sysctlPath(key)));

/** At boot the last file by name wins, so ours goes right after any that would lower a limit again. */
function sysctlFile(wanted: Record<string, number>, sysctls: Kernel['sysctls']): string {
  const names = Object.entries(wanted).flatMap(([key, least]) => {
    const atBoot = sysctls[key]?.atBoot;
    const lowers = atBoot && atBoot.value < least && atBoot.file > USUAL_FILE;
    return lowers ? atBoot.file.replace(/(\.slipway)?\.conf$/, '.slipway.conf') : [];
  });
  return `/etc/sysctl.d/${names.sort().at(-1) ?? USUAL_FILE}`;
}

export function raiseSysctls(wanted: Record<string, number>, sysctls: Kernel['sysctls']): Fix {
  const file = sysctlFile(wanted, sysctls);
  const lines = Object.entries(wanted).map(([key, value]) => `${key}=${value}`);
  return {
    does: `Set ${listed(lines)}, now and in ${file}`,
    command: `printf '%s\\n' ${lines.join(' ')} >> ${shellQuote(file)} && sysctl -p ${shellQuote(file)}`,
    async apply({ receipt }) {
      for (const [key, value] of Object.entries(wanted)) {
        const old = await readSysctl(key);
        if (old >= value) continue;
        await receipt.record({ kind: 'sysctl', id: key, scope: 'host', details: { old, value } });
        await addLine(file, `${key}=${value}`, receipt);
        await writeFile(sysctlPath(key), `${value}\n`);
      }
    },
  };
}

export const undoSysctl: Undo = {
  kind: 'sysctl',
  title: (keys) => `Restore ${listed(keys)}`,
  async undo({ id: key, details }) {
    // Any other value is someone's later choice.
    if ((await readSysctl(key)) === details?.value) await writeFile(sysctlPath(key), `${details.old}\n`);
  },
};

/** Uninstall removes the file and leaves the module loaded, since other software may be using it by then. */
export function loadModule(name: string): Fix {
  const file = `/etc/modules-load.d/slipway-${name}.conf`;
  return {
    does: `Load ${name}, now and through ${file}`,
    command: `modprobe ${name} && echo ${name} >> ${file}`,
    async apply({ receipt, signal }) {
      await addLine(file, name, receipt);
      await run(['modprobe', name], { signal });
    },
  };
}

async function addLine(path: string, line: string, receipt: Receipt): Promise<void> {
  await receipt.record({ kind: 'file', id: path, scope: 'host' });
  const lines = new Set([...((await readText(path))?.split('\n') ?? []), line].filter(Boolean));
  await writeAtomically(path, `${[...lines].join('\n')}\n`, { mode: 0o644 });
}
