import type { Host } from '../../lab/host/host.ts';

/** Lets root on `control` log in to each host as `user`, and adds their host keys to known_hosts. */
export async function allowSsh(control: Host, hosts: Host[], user = 'root') {
  const key = await control.must(`mkdir -p -m 700 .ssh
    [ -e .ssh/id_ed25519 ] || ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519 >&2
    cat .ssh/id_ed25519.pub`);
  for (const host of hosts) {
    await host.must('mkdir -p -m 700 .ssh; cat >>.ssh/authorized_keys', { user, input: key });
    const hostKey = await host.read('/etc/ssh/ssh_host_ed25519_key.pub');
    await control.must('cat >>.ssh/known_hosts', { input: `${host.address} ${hostKey}` });
  }
}

/** The file is written as JSON, which is valid YAML. */
export const writeFleet = (control: Host, fleet: object) => control.write('/root/fleet.yaml', JSON.stringify(fleet));
