// Copies supervisor.sh and a shell into the agent's container, whose image has no shell.

import { PINNED } from '../download/versions.ts';
import type { Pod } from '../kube/objects.ts';
import type { Settings } from '../settings/table.ts';
import SCRIPT from './supervisor.sh' with { type: 'text' };

export const SUPERVISOR_SCRIPT = SCRIPT;
/** The name of its ConfigMap. */
export const SUPERVISOR = 'pipeops-agent-supervisor';
export const SCRIPT_FILE = 'supervisor.sh';
export const SUPERVISOR_DIRECTORY = '/slipway';
const AGENT_BINARY = '/usr/local/bin/pipeops-agent';

export const NOT_SUPERVISED = {
  message: 'The agent has no supervisor, so it can stay offline after a reboot or an outage.',
  fix: `Make ${PINNED.busyboxImage} available, or specify a copy of it with --busybox-image. Then run \`slipway install\`.`,
};

export function wantedBusybox({ busyboxImage = PINNED.busyboxImage }: Settings): string | undefined {
  return busyboxImage === 'none' ? undefined : busyboxImage;
}

/** This runs in the BusyBox image, and copies BusyBox and the C library that it is linked to. */
export const COPY_BUSYBOX = `cp -fL /bin/busybox /lib/*.so* ${SUPERVISOR_DIRECTORY} && cp -fL /lib/ld-* ${SUPERVISOR_DIRECTORY}/ld.so`;

/** The command that runs the script with the copy of BusyBox in `directory`. */
export function supervisorCommand(directory: string, port: number, action: 'run' | 'ready'): string[] {
  const shell = [`${directory}/ld.so`, '--library-path', directory, `${directory}/busybox`, 'sh'];
  return [...shell, `${directory}/${SCRIPT_FILE}`, String(port), action, ...(action === 'run' ? [AGENT_BINARY] : [])];
}

/** What a pod and its container need so that the agent runs under the supervisor. */
interface Supervision {
  initContainers: object[];
  volumes: object[];
  volumeMounts: object[];
  container: { command: string[]; readinessProbe: object; livenessProbe: object };
}

export const HARDENED = {
  allowPrivilegeEscalation: false,
  readOnlyRootFilesystem: true,
  capabilities: { drop: ['ALL'] },
};

export function supervision(busyboxImage: string, port: number): Supervision {
  const mount = { name: 'supervisor', mountPath: SUPERVISOR_DIRECTORY };
  const isRegistered = { exec: { command: supervisorCommand(SUPERVISOR_DIRECTORY, port, 'ready') }, timeoutSeconds: 8 };
  const amounts = { cpu: '100m', memory: '32Mi' };
  return {
    initContainers: [
      {
        name: 'supervisor',
        image: busyboxImage,
        imagePullPolicy: 'IfNotPresent',
        command: ['sh', '-c', `${COPY_BUSYBOX} && cp -fL /script/${SCRIPT_FILE} ${SUPERVISOR_DIRECTORY}`],
        resources: { requests: amounts, limits: { ...amounts, cpu: '500m' } },
        securityContext: HARDENED,
        volumeMounts: [mount, { name: 'supervisor-script', mountPath: '/script', readOnly: true }],
      },
    ],
    volumes: [
      { name: 'supervisor', emptyDir: {} },
      { name: 'supervisor-script', configMap: { name: SUPERVISOR } },
    ],
    volumeMounts: [{ ...mount, readOnly: true }],
    container: {
      command: supervisorCommand(SUPERVISOR_DIRECTORY, port, 'run'),
      readinessProbe: { ...isRegistered, periodSeconds: 5, failureThreshold: 2 },
      // This only restarts a supervisor that hangs. A working supervisor exits before these 20 minutes are over.
      livenessProbe: { ...isRegistered, periodSeconds: 60, failureThreshold: 20 },
    },
  };
}

/** The image that gives a pod's supervisor its shell, if it has a supervisor. */
export function busyboxOf(pod: Pick<Pod, 'spec'> | undefined): string | undefined {
  return pod?.spec?.initContainers?.find(({ name }) => name === 'supervisor')?.image;
}
