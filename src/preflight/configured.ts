// Adjusts the host checks to the user's own k3s options.

import { join } from 'node:path';
import { apiPortOf, optionText } from '../distros/k3s/in-force.ts';
import { API_PORT } from '../distros/k3s/layout.ts';
import { decidedOptions } from '../distros/k3s/own-settings.ts';
import { readDirectory } from '../host/facts/directories.ts';
import { readDisks } from '../host/facts/disks.ts';
import { thisMachine } from '../host/facts/machine.ts';
import { readListeners } from '../host/facts/ports.ts';
import type { DirectoryUse } from '../host/facts/types.ts';
import type { Subject } from './check.ts';

export function withUsersOptions(subject: Subject): Subject {
  const { type, role, settings, facts } = subject;
  if (type !== 'k3s') return subject;
  const decided = decidedOptions(settings, role);
  const apiPort = apiPortOf(decided);
  const volumes = optionText(decided, 'default-local-storage-path');
  const kubeletRoot = decided
    .get('kubelet-arg')
    ?.flatMap(({ value }) => /^-*root-dir=(.+)/.exec(value)?.[1] ?? [])
    .at(-1);
  const paths: Partial<Record<DirectoryUse, string>> = { pods: kubeletRoot && join(kubeletRoot, 'pods'), volumes };
  const moved = apiPort === API_PORT ? [] : readListeners(thisMachine(), [apiPort, apiPort + 1]);
  return {
    ...subject,
    apiPort,
    usersOptions: Object.fromEntries([...decided].map(([name, items]) => [name, items.map(({ value }) => value)])),
    facts: {
      ...facts,
      listeners: [...facts.listeners, ...moved],
      directories: facts.directories?.map((usual) => {
        const path = paths[usual.use];
        return path ? { use: usual.use, ...readDirectory(thisMachine(), path) } : usual;
      }),
      disks: { ...facts.disks, ...(volumes && { volumes: readDisks(thisMachine(), volumes).data }) },
    },
  };
}
