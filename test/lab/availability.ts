import { spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';

const programs = ['runc', 'debootstrap', 'ip', 'unshare', 'nsenter', 'flock', 'openssl'];
const succeeds = (script: string) => spawnSync('sh', ['-c', script]).status === 0;

function lacking(who: string, needed: string[], installer: string) {
  const missing = needed.filter((program) => !succeeds(`command -v ${program}`));
  return missing.length > 0 ? `${who} needs ${missing.join(', ')}, which ${installer} installs` : undefined;
}

export function whyNoLab() {
  if (process.platform !== 'linux' || process.arch !== 'x64') return 'the lab needs Linux on x86-64';
  if (process.getuid?.() !== 0) return 'the lab needs root';
  const missing = lacking('the lab', programs, 'scripts/test.sh');
  if (missing) return missing;
  if (!succeeds('unshare --pid --fork --mount --net true')) return 'the lab needs to create namespaces';
  // The kernel loads every other module on demand. Without this one, a pod cannot reach a Service on its own node.
  if (!existsSync('/proc/sys/net/bridge')) return 'the lab needs a kernel module: run `modprobe br_netfilter`';
  return undefined;
}

export const whyNoVm = () =>
  whyNoLab() ?? lacking('a VM', ['qemu-system-x86_64', 'mkfs.ext4', 'ssh'], 'scripts/test.sh --vm');

/** Returns the reason if the lab cannot run here. Under CI=true it throws, so that CI never passes by skipping. */
export function labUnavailable() {
  const reason = whyNoLab();
  if (reason && process.env.CI === 'true') throw new Error(`CI must run the e2e tests, but ${reason}`);
  return reason;
}
