import { sha256 } from '../build/cache.ts';
import type { Publisher } from '../mirror/publisher.ts';

export const launcherOf = (standin: string) => `#!/bin/sh\nexec /usr/bin/node /opt/lab/standins/${standin}.mjs "$@"\n`;

export const publishK3d: Publisher = async () => {
  const release = 'github.com/k3d-io/k3d/releases/download/v5.9.0';
  return {
    [`${release}/k3d-linux-amd64`]: launcherOf('k3d'),
    [`${release}/checksums.txt`]: `${sha256(launcherOf('k3d'))}  _dist/k3d-linux-amd64\n`,
  };
};
