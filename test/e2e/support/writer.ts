// A pod that writes continuously, and a check that a copy of its volume is consistent.
import { type Host, waitFor } from '../../lab/index.ts';
import { claimSpec, workspace } from './volumes.ts';

/** Each round writes a counter to a memory-mapped file, a database and a plain file, in that order. */
const WRITE = `
import mmap, os, sqlite3, time
os.chdir('/data')
db = sqlite3.connect('rows.db', isolation_level=None)
db.executescript('PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF; CREATE TABLE IF NOT EXISTS t (n INTEGER PRIMARY KEY, b)')
n = db.execute('SELECT coalesce(max(n), 0) FROM t').fetchone()[0]
mapped, plain = [os.open(name, os.O_RDWR | os.O_CREAT) for name in ('a-mapped', 'z-plain')]
os.ftruncate(mapped, 12)
memory = mmap.mmap(mapped, 12)
while True:
    n += 1
    memory[:] = b'%12d' % n
    db.execute('INSERT INTO t VALUES (?, randomblob(100))', (n,))
    os.pwrite(plain, b'%12d' % n, 0)
    time.sleep(0.01)
`;

const CHECK = `
import sqlite3
db = sqlite3.connect('rows.db')
counts = [int(open('a-mapped').read()), db.execute('SELECT max(n) FROM t').fetchone()[0], int(open('z-plain').read())]
print(db.execute('PRAGMA integrity_check').fetchone()[0], 'at one moment' if 0 <= counts[0] - counts[2] <= 1 and counts[0] >= counts[1] >= counts[2] else counts)
`;
export const CONSISTENT = 'ok at one moment\n';

export const checkCopy = (host: Host, directory: string) => host.must(['python3', '-c', CHECK], { cwd: directory });

/**
 * The pod runs the host's Python. Returns the directory of its volume, and a shell test that is true while it is
 * frozen.
 */
export async function startWriter(host: Host, namespace: string, name: string) {
  const space = workspace(host, namespace);
  const borrowed = Object.entries({ '/usr': '/usr', '/lib': '/usr/lib', '/lib64': '/usr/lib64' });
  await space.apply('v1', 'Namespace', namespace);
  await space.apply('v1', 'PersistentVolumeClaim', name, claimSpec);
  await space.apply('v1', 'Pod', name, {
    terminationGracePeriodSeconds: 1,
    volumes: [
      { name: 'data', persistentVolumeClaim: { claimName: name } },
      ...borrowed.map(([, path], index) => ({ name: `host${index}`, hostPath: { path } })),
    ],
    containers: [
      {
        name: 'main',
        image: 'docker.io/library/busybox:1.37',
        command: ['/usr/bin/python3', '-c', WRITE],
        volumeMounts: [
          { name: 'data', mountPath: '/data' },
          ...borrowed.map(([mountPath], index) => ({ name: `host${index}`, mountPath, readOnly: true })),
        ],
      },
    ],
  });
  const directory = await waitFor(async () => {
    const path = await space.pathOf(name);
    return (await host.run(['test', '-s', `${path}/z-plain`])).code === 0 && path;
  });
  const uid = await space.kubectl(['get', `pod/${name}`, '-ojsonpath={.metadata.uid}']);
  const files = `-path '*pod${uid}/freezer.state' -o -path '*pod${uid}/cgroup.freeze'`;
  const control = (await host.must(`find /sys/fs/cgroup ${files} | sort | head -1`)).trim();
  return { directory, isFrozen: `[[ $(<${control}) =~ FROZEN|1 ]]` };
}
