import { exec, run } from '../host/exec.ts';
import { EXTERNAL_INTERFACE, PLACEHOLDER_INTERFACE } from '../host/facts/addresses.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { placeText, removeWithDraft } from '../host/files.ts';
import { type Fix, listed, type Undo } from './check.ts';

/** A change that is lost at a reboot, so a dedicated service applies it again before k3s starts. */
interface BootService {
  does: string;
  /** Idempotent shell commands. They are written into a unit file, so they must not contain `'`, `$` or `%`. */
  start: string[];
  undo: string;
}

const LINK = PLACEHOLDER_INTERFACE;

const addLink = (name: string): string =>
  `[ -e /sys/class/net/${name} ] || ip link add ${name} type dummy || ip link add ${name} type bridge`;
const deleteLink = (name: string): string => `[ ! -e /sys/class/net/${name} ] || ip link delete ${name}`;

const SERVICES = {
  'slipway-kmsg': {
    does: 'Link /dev/kmsg to /dev/console',
    // A container without a console gets /dev/null, which the kubelet also accepts.
    start: ['[ -e /dev/kmsg ] || ln -sf /dev/console /dev/kmsg', '[ -e /dev/kmsg ] || ln -sf /dev/null /dev/kmsg'],
    undo: '[ ! -L /dev/kmsg ] || rm /dev/kmsg',
  },
  // With the highest metric, any real default route takes precedence. The addresses are reserved for documentation.
  'slipway-default-route': {
    does: `Add a default route that leads nowhere, on a new interface ${LINK}`,
    start: [
      addLink(LINK),
      `ip address replace 203.0.113.254/31 dev ${LINK}`,
      `ip link set ${LINK} up`,
      `ip route replace default via 203.0.113.255 dev ${LINK} metric 2147483647`,
    ],
    undo: deleteLink(LINK),
  },
  'slipway-external-ip': {
    does: `Give this host its external address too, on a new interface ${EXTERNAL_INTERFACE}`,
    start: [deleteLink(EXTERNAL_INTERFACE), addLink(EXTERNAL_INTERFACE), `ip link set ${EXTERNAL_INTERFACE} up`],
    undo: deleteLink(EXTERNAL_INTERFACE),
  },
} satisfies Record<string, BootService>;

type Name = keyof typeof SERVICES;

const INITS = {
  systemd: {
    path: (name: string) => `/etc/systemd/system/${name}.service`,
    mode: 0o644,
    enable: (name: string) => ['systemctl', 'enable', name],
    disable: (name: string) => ['systemctl', 'disable', '--now', name],
    text: ({ does, start }: BootService) => [
      '[Unit]',
      `Description=${does}`,
      'Before=k3s.service k3s-agent.service',
      '[Service]',
      'Type=oneshot',
      'RemainAfterExit=yes',
      ...start.map((line) => `ExecStart=/bin/sh -c '${line}'`),
      '[Install]',
      'WantedBy=multi-user.target',
    ],
  },
  openrc: {
    path: (name: string) => `/etc/init.d/${name}`,
    mode: 0o755,
    enable: (name: string) => ['rc-update', 'add', name, 'default'],
    disable: (name: string) => ['rc-update', 'del', name, 'default'],
    text: ({ does, start }: BootService) => [
      '#!/sbin/openrc-run',
      `description='${does}'`,
      'depend() { before k3s k3s-agent; }',
      'start() {',
      ...start.map((line) => `  ${line}`),
      '}',
    ],
  },
};

const initNamed = (name: unknown) => (name === 'openrc' ? INITS.openrc : INITS.systemd);

/** `more` are additional start commands that depend on the host. */
export function bootService(name: Name, facts: HostFacts, more: string[] = []): Fix {
  const service = { ...SERVICES[name], start: [...SERVICES[name].start, ...more] };
  const init = initNamed(facts.init);
  return {
    does: `${service.does}, now and at each boot through ${init.path(name)}`,
    command: 'slipway check --fix',
    async apply({ receipt, signal }) {
      await receipt.record({ kind: 'boot-service', id: name, scope: 'host', details: { init: facts.init } });
      await placeText(init.path(name), `${init.text(service).join('\n')}\n`, init.mode);
      await run(init.enable(name), { signal });
      await run(['sh', '-ec', service.start.join('\n')], { signal });
    },
  };
}

export function withoutBootService(name: Name, facts: HostFacts): Fix {
  return {
    does: `Remove the service ${name} and undo its changes`,
    command: 'slipway check --fix',
    async apply(context) {
      await undoBootService.undo(
        { kind: 'boot-service', id: name, scope: 'host', details: { init: facts.init } },
        context,
      );
      await context.receipt.forget('boot-service', name);
    },
  };
}

export const undoBootService: Undo = {
  kind: 'boot-service',
  title: (names) => `Remove ${listed(names)}`,
  async undo({ id, details }, { signal }) {
    const init = initNamed(details?.init);
    // This fails for a service that was recorded but never written, so the exit code is ignored.
    await exec(init.disable(id), { signal });
    await removeWithDraft(init.path(id));
    await run(['sh', '-ec', SERVICES[id as Name].undo], { signal });
    if (init === INITS.systemd) await run(['systemctl', 'daemon-reload'], { signal });
  },
};
