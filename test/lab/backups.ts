// Real restic, and real servers for its repositories.
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { layer, once, sha256File } from './build/cache.ts';
import { certificatesLayer } from './build/system.ts';
import { github, toolLayer, versions } from './build/tools.ts';
import type { Host } from './host/host.ts';
import type { Lab } from './lab.ts';
import type { Publisher } from './mirror/publisher.ts';
import { must, quote } from './process.ts';
import { waitFor } from './wait.ts';

const resticRelease = github('restic/restic', versions.restic);
const resticAsset = `restic_${versions.restic}_linux_amd64.bz2`;
const rcloneRelease = github('rclone/rclone', versions.rclone);
const rcloneAsset = `rclone-v${versions.rclone}-linux-amd64`;

/** Hosts have neither restic nor rclone, so Slipway has to download restic. These are paths on this machine. */
const resticProgram = once(async () => {
  const download = { url: `${resticRelease}/${resticAsset}`, checksums: `${resticRelease}/SHA256SUMS` };
  const tool = { program: 'restic', conda: `restic=${versions.restic}`, download };
  return join(await toolLayer('restic', '/bin', [tool]), 'bin/restic');
});

const rcloneProgram = once(async () => {
  const url = `${rcloneRelease}/${rcloneAsset}.zip`;
  const download = { url, checksums: `${rcloneRelease}/SHA256SUMS`, member: `${rcloneAsset}/rclone` };
  const tool = { program: 'rclone', conda: `rclone=${versions.rclone}`, download };
  return join(await toolLayer('rclone', '/bin', [tool]), 'bin/rclone');
});

export const publishRestic: Publisher = async () => {
  const program = await resticProgram();
  const directory = await layer('restic-asset', [program], async (directory) => {
    await must(`bzip2 -c ${quote(program)} >${quote(join(directory, resticAsset))}`);
    await writeFile(
      join(directory, 'SHA256SUMS'),
      `${await sha256File(join(directory, resticAsset))}  ${resticAsset}\n`,
    );
  });
  const release = resticRelease.replace('https://', '');
  return Object.fromEntries(
    [resticAsset, 'SHA256SUMS'].map((name) => [`${release}/${name}`, { file: join(directory, name) }]),
  );
};

/** Copies restic to a host, outside PATH, for the test's own use. Returns its path there. */
export async function giveRestic(host: Host) {
  await host.write('/opt/lab/bin/restic', await readFile(await resticProgram()), { mode: 0o755 });
  return '/opt/lab/bin/restic';
}

/**
 * rclone's S3 server at https://s3.lab.test:9000, with a certificate from the lab's CA. It checks each request's
 * signature. A bucket is a directory in `directory` on this machine.
 */
export async function startS3(lab: Lab) {
  const [rclone, certificates] = [await rcloneProgram(), await certificatesLayer()];
  const home = join(lab.bridge.directory, 's3');
  const directory = join(home, 'buckets');
  const env = { AWS_ACCESS_KEY_ID: 'lab-access-key-id', AWS_SECRET_ACCESS_KEY: 'lab/secret+access$key%41' };
  const isUp = async () => (await lab.bridge.run('exec 3<>/dev/tcp/10.77.0.1/9000')).code === 0;
  await mkdir(directory, { recursive: true });
  const start = async () => {
    await lab.bridge.must(`cd ${quote(home)}
      setsid ${quote(rclone)} serve s3 buckets --config /dev/null --cache-dir cache --addr 10.77.0.1:9000 \\
        --auth-key ${quote(Object.values(env).join(','))} --dir-cache-time 0 --no-cleanup \\
        --cert ${quote(certificates)}/server.crt --key ${quote(certificates)}/server.key </dev/null >>log 2>&1 &
      echo $! >pid`);
    await waitFor(isUp, { what: 'the S3 server' });
  };
  await start();
  return {
    env,
    directory,
    start,
    repository: (bucket: string) => `s3:https://s3.lab.test:9000/${bucket}`,
    async stop() {
      await lab.bridge.must(`kill -KILL "$(cat ${quote(home)}/pid)"`);
      await waitFor(async () => !(await isUp()), { what: 'the S3 server to stop' });
    },
  };
}

/**
 * Lets `user` on `client` log in to `storage` as guest, with a key and an entry in known_hosts. Returns the address of
 * a repository, which is /home/guest/NAME on `storage`.
 */
export async function allowSftp(client: Host, storage: Host, { user = 'root', name = 'backups' } = {}) {
  const key = await client.must(
    `mkdir -p -m 700 .ssh
    [ -e .ssh/id_ed25519 ] || ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519 >&2
    cat .ssh/id_ed25519.pub`,
    { user },
  );
  await storage.must('mkdir -p -m 700 .ssh; cat >>.ssh/authorized_keys', { user: 'guest', input: key });
  const hostKey = await storage.read('/etc/ssh/ssh_host_ed25519_key.pub');
  await client.must('cat >>.ssh/known_hosts', { user, input: `${storage.address} ${hostKey}` });
  return `sftp:guest@${storage.address}:/home/guest/${name}`;
}
