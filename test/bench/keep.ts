import { workspace } from '../e2e/support/volumes.ts';
import type { Lab } from '../lab/index.ts';
import { inTurn, type Row, seconds } from './measure.ts';

/**
 * Measures `uninstall --keep-data` and the next install, with 64 kB volumes that must all move out of k3s's directory.
 */
export async function keep(lab: Lab): Promise<Row[]> {
  let hosts = 0;
  const withClaims = (count: number) => async () => {
    const host = await lab.host(`keeper${hosts++}`);
    const slipway = (words: string) => seconds(host, `${host.slipwayPath} ${words}`, { env: lab.settings });
    await slipway('install --no-agent');
    const names = Array.from({ length: count }, (_, index) => `v${index}`);
    await workspace(host, 'shop').byHand(
      Object.fromEntries(names.map((name) => [name, `/var/lib/rancher/k3s/storage/${name}`])),
    );
    await host.must(`mkdir -p /var/lib/rancher/k3s/storage; cd $_
      for name in ${names.join(' ')}; do mkdir $name; head -c 64k /dev/urandom >$name/file; done`);
    const took = (await slipway('uninstall --force --uninstall-k3s --keep-data')) + (await slipway('install'));
    const bound = (await host.kubectl(['-n', 'shop', 'get', 'pvc'])).match(/ Bound /g)?.length;
    if (bound !== count) throw new Error(`${bound} of ${count} claims are bound`);
    await host.destroy();
    return took;
  };
  const { few, many } = await inTurn(3, { few: withClaims(30), many: withClaims(300) });
  return [{ work: 'Keep and reattach 300 claims', slipway: many, baseline: few, target: 11 }];
}
