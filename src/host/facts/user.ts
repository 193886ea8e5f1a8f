import { spawnSync } from 'node:child_process';
import { homedir, userInfo } from 'node:os';
import type { User } from './types.ts';

/** Under sudo, the user who typed the command, with the home that the user database gives. */
export function invokingUser(): User {
  const { SUDO_USER: name, SUDO_UID, SUDO_GID, USER } = process.env;
  const uid = process.getuid?.() ?? 0;
  const behindSudo = uid === 0 && name && name !== 'root' ? lookUp(name) : undefined;
  if (behindSudo) {
    return { ...behindSudo, uid: Number(SUDO_UID ?? behindSudo.uid), gid: Number(SUDO_GID ?? behindSudo.gid) };
  }
  return {
    name: uid === 0 ? 'root' : USER || userInfo().username,
    uid,
    gid: process.getgid?.() ?? 0,
    home: homedir(),
  };
}

/** Asks the system, since a directory service's users are not in /etc/passwd. */
function lookUp(name: string): User | undefined {
  const onMac = process.platform === 'darwin';
  const [program, ...args] = onMac ? (['id', '-P', name] as const) : (['getent', 'passwd', name] as const);
  const fields = (spawnSync(program, args, { encoding: 'utf8', timeout: 5_000 }).stdout ?? '').trim().split(':');
  const home = fields.at(-2);
  return home ? { name, uid: Number(fields[2]), gid: Number(fields[3]), home } : undefined;
}
