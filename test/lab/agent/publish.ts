import { once, sha256 } from '../build/cache.ts';
import { bundle } from '../build/standins.ts';
import { buildImage } from '../images/build.ts';
import type { Publisher } from '../mirror/publisher.ts';

// The bundle is CommonJS, because Node treats a file with no extension as CommonJS.
const program = once(async () => `#!/usr/bin/node\n${await bundle('agent/main.ts', 'cjs')}`);

/** Like the real image: no shell, a user given by name, and `--help` unless the pod has arguments. */
export const agentImage = async (build: string) =>
  buildImage({
    name: `pipeops-agent ${build}`,
    busybox: false,
    programs: ['/usr/bin/node'],
    files: {
      '/usr/local/bin/pipeops-agent': await program(),
      '/etc/passwd': 'pipeops:x:10001:10001::/nonexistent:/sbin/nologin\n',
    },
    user: 'pipeops',
    entrypoint: ['/usr/local/bin/pipeops-agent'],
    cmd: ['--help'],
  });

/** The last release that has binaries. Later releases contain only the chart's archive. */
export const publishAgent: Publisher = async () => {
  const binary = `${await program()}\n// Release v0.0.55\n`;
  const assets = 'github.com/PipeOpsHQ/pipeops-k8-agent/releases/download/v0.0.55';
  return {
    [`${assets}/pipeops-agent-linux-amd64`]: binary,
    [`${assets}/checksums.txt`]: `${sha256(binary)}  pipeops-agent-linux-amd64\n`,
  };
};
