import { type Machine, rows, words } from './machine.ts';
import type { EnclosingContainer, HostFacts } from './types.ts';

const CLOUDS: [RegExp, string][] = [
  [/amazon/i, 'AWS'],
  [/google compute/i, 'Google Cloud'],
  [/7783-7084-3265-9085-8269-3286-77/, 'Azure'],
  [/digitalocean/i, 'DigitalOcean'],
  [/hetzner/i, 'Hetzner'],
  [/linode|akamai/i, 'Linode'],
  [/vultr/i, 'Vultr'],
  [/oraclecloud/i, 'Oracle Cloud'],
  [/alibaba/i, 'Alibaba Cloud'],
  [/scaleway/i, 'Scaleway'],
  [/upcloud/i, 'UpCloud'],
  [/openstack/i, 'OpenStack'],
];

const HYPERVISORS: [RegExp, string][] = [
  [/virtualbox|innotek/i, 'VirtualBox'],
  [/vmware/i, 'VMware'],
  [/parallels/i, 'Parallels'],
  [/microsoft corporation virtual machine/i, 'Hyper-V'],
  [/\bxen\b/i, 'Xen'],
  [/qemu|kvm|bochs/i, 'KVM'],
];

const CI_VARIABLES = { GITHUB_ACTIONS: 'GitHub Actions', GITLAB_CI: 'GitLab CI', JENKINS_URL: 'Jenkins', CI: 'CI' };

/** SMBIOS chassis types: portable, laptop, notebook, sub-notebook, tablet, convertible, detachable. */
const PORTABLE_CHASSIS = [8, 9, 10, 14, 30, 31, 32];

type Platform = Pick<
  HostFacts,
  'release' | 'init' | 'personal' | 'hypervisor' | 'cloud' | 'container' | 'wsl' | 'ci' | 'raspberryPi'
>;

/** What sort of machine this is. */
export async function readPlatform(machine: Machine): Promise<Platform> {
  const ci = Object.entries(CI_VARIABLES).find(([name]) => !/^(|0|false|no)$/i.test(machine.env[name] ?? ''))?.[1];
  if (machine.os === 'darwin') return { release: macRelease(machine), init: 'none', personal: 'desktop', ci };

  const container = await readContainer(machine);
  const dmi = (name: string): string => machine.read(`/sys/class/dmi/id/${name}`)?.trim() ?? '';
  const maker = ['sys_vendor', 'product_name', 'bios_vendor', 'bios_version', 'chassis_asset_tag'].map(dmi).join(' ');
  const named = (names: [RegExp, string][]) => names.find(([pattern]) => pattern.test(maker))?.[1];
  const model = machine.read('/proc/device-tree/model')?.replaceAll('\0', '');
  const isVirtual = /^flags\b.*\bhypervisor\b/m.test(machine.read('/proc/cpuinfo') ?? '');
  // A container shows the chassis of the machine that runs it.
  const isLaptop = !container && PORTABLE_CHASSIS.includes(Number(dmi('chassis_type')));
  const hasDesktop =
    machine.env.XDG_CURRENT_DESKTOP || machine.list('/run/systemd/units').some((unit) => DISPLAY_MANAGER.test(unit));
  return {
    release: linuxRelease(machine),
    init: machine.resolve('/run/systemd/system') ? 'systemd' : machine.resolve('/run/openrc') ? 'openrc' : 'none',
    personal: isLaptop ? 'laptop' : hasDesktop ? 'desktop' : undefined,
    hypervisor: named(HYPERVISORS) ?? (isVirtual ? 'unknown' : undefined),
    cloud: named(CLOUDS),
    container,
    wsl: container ? undefined : wslVersion(machine),
    ci,
    raspberryPi: model?.startsWith('Raspberry Pi') ? model : undefined,
  };
}

const DISPLAY_MANAGER = /^invocation:(gdm3?|sddm|lightdm)\.service$/;

function wslVersion({ kernelRelease, env }: Machine): 1 | 2 | undefined {
  if (kernelRelease.endsWith('-Microsoft')) return 1;
  return /microsoft/i.test(kernelRelease) || env.WSL_DISTRO_NAME ? 2 : undefined;
}

async function readContainer(machine: Machine): Promise<EnclosingContainer | undefined> {
  const declared =
    machine.read('/run/systemd/container')?.trim() ||
    /(?:^|\0)container=([^\0]+)/.exec(machine.read('/proc/1/environ') ?? '')?.[1] ||
    (machine.resolve('/.dockerenv') && 'docker') ||
    (machine.resolve('/run/.containerenv') && 'podman') ||
    (machine.env.KUBERNETES_SERVICE_HOST && 'kubernetes');
  // systemd counts WSL as a container.
  if (!declared || declared === 'wsl') return undefined;
  const type = declared.startsWith('lxc') ? 'lxc' : declared;
  const [[, outerUid = '0'] = []] = rows(machine.read('/proc/self/uid_map'));
  const trial = type === 'lxc' && machine.isRoot ? await machine.run(['unshare', '-nm', 'true']) : undefined;
  return { type, unprivileged: outerUid !== '0', nesting: trial && trial.code === 0 };
}

function linuxRelease(machine: Machine): HostFacts['release'] {
  const text = machine.read('/etc/os-release') ?? machine.read('/usr/lib/os-release') ?? '';
  const value = (key: string) => new RegExp(`^${key}=["']?(.*?)["']?\\s*$`, 'm').exec(text)?.[1];
  return {
    id: value('ID') ?? 'linux',
    like: words(value('ID_LIKE')),
    version: value('VERSION_ID') ?? '',
    name: value('PRETTY_NAME') ?? 'Linux',
  };
}

function macRelease(machine: Machine): HostFacts['release'] {
  const plist = machine.read('/System/Library/CoreServices/SystemVersion.plist') ?? '';
  const version = /<key>ProductVersion<\/key>\s*<string>([^<]+)/.exec(plist)?.[1] ?? '';
  return { id: 'macos', like: [], version, name: `macOS ${version}`.trim() };
}

const ADMIN_GROUP = /^(?:sudo|wheel|admin):[^:]*:(\d+):/gm;

/** This never prompts for a password. */
export async function readPrivilege(machine: Machine): Promise<HostFacts['privilege']> {
  if (machine.isRoot) return 'root';
  if (!machine.has('sudo')) return 'none';
  const adminGroups = [...(machine.read('/etc/group') ?? '').matchAll(ADMIN_GROUP)].map(([, gid]) => Number(gid));
  if (adminGroups.some((gid) => machine.groups.includes(gid))) return 'sudo';
  // Unlike running a command, `sudo -v` rejects a user without sudo permissions before it asks for a password.
  const answer = await machine.run(['sudo', '-n', '-v'], 10_000);
  return answer?.code === 0 || /(password|authentication) is required/.test(answer?.stderr ?? '') ? 'sudo' : 'none';
}
