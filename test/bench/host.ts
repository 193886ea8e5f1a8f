// The cases that need only a host.
import { randomBytes } from 'node:crypto';
import { sha256 } from '../lab/build/cache.ts';
import { kubernetesDirectory } from '../lab/build/tools.ts';
import type { Lab } from '../lab/index.ts';
import { inTurn, type Row, seconds } from './measure.ts';

export async function detect(lab: Lab): Promise<Row[]> {
  const host = await lab.host('bare');
  const took = await inTurn(21, {
    slipway: () => seconds(host, `${host.slipwayPath} detect`),
    baseline: () => seconds(host, `${kubernetesDirectory()}/kubectl version --client`),
  });
  await host.destroy();
  return [{ work: 'detect', ...took, target: 2 }];
}

/** `sync` ensures that neither command waits for the disk to flush what the other wrote. */
const WIPE = 'rm -rf /var/cache/slipway /srv/file /usr/local/bin/k3s; sync -f /srv';

/** The file is served as a k3s release, whose install script only reports Slipway's peak memory, and fails. */
export async function download(lab: Lab): Promise<Row[]> {
  const version = 'v1.34.999+k3s1';
  const [release, tree] = [
    `github.com/k3s-io/k3s/releases/download/${version}`,
    `raw.githubusercontent.com/k3s-io/k3s/${version}`,
  ];
  const [file, script] = [randomBytes(200e6), 'grep VmHWM /proc/$PPID/status >/run/peak; exit 1\n'];
  await lab.mirror.publish({
    [`${release}/k3s`]: file,
    [`${release}/sha256sum-amd64.txt`]: `${sha256(file)}  k3s\n`,
    [`${tree}/install.sh`]: script,
    [`${tree}/install.sh.sha256sum`]: `${sha256(script)}  install.sh\n`,
  });
  const host = await lab.host('bare');
  let peakMb = 0;
  const took = await inTurn(7, {
    async slipway() {
      await host.must(WIPE);
      const { stdout } = await host.slipway(['--no-agent', '--json'], { env: { K3S_VERSION: version } });
      const step = JSON.parse(stdout).steps.find(({ id, outcome }) => id === 'k3s.download' && outcome === 'changed');
      peakMb = Math.max(peakMb, (Number(/\d+/.exec(await host.read('/run/peak'))[0]) * 1024) / 1e6);
      return step.ms / 1000;
    },
    async baseline() {
      await host.must(WIPE);
      return seconds(
        host,
        `curl -fsS --cacert /opt/lab/ca.crt -o /srv/file ${lab.mirror.url}/${release}/k3s && sha256sum /srv/file`,
      );
    },
  });
  await host.destroy();
  return [
    {
      work: 'A verified 200 MB download',
      ...took,
      note: `${peakMb.toFixed(0)} MB of memory; the target is 150`,
    },
  ];
}
