import { fail, pass, warn } from '../../engine/findings.ts';
import {
  ETCD_PORTS,
  INGRESS_PORTS,
  SERVER_PORTS,
  VXLAN_PORT,
  WIREGUARD_PORT,
  WORKER_PORTS,
} from '../../host/facts/ports.ts';
import type { HostFacts, Listener } from '../../host/facts/types.ts';
import { type Check, isFirstServer, listed, runsEtcd } from '../check.ts';

function listenersOn(ports: number[], protocol: Listener['protocol'], { listeners }: HostFacts): Listener[] {
  return ports.flatMap((port) => listeners.find((each) => each.port === port && each.protocol === protocol) ?? []);
}

function holder({ owner }: Listener): string {
  return owner ? `${owner.name} (process ${owner.pid}${owner.unit ? `, ${owner.unit}` : ''})` : 'another program';
}

function howToFree({ owner, port, protocol }: Listener): string {
  if (!owner) return `Find it with \`sudo ss -lnp --${protocol} sport = :${port}\` and stop it`;
  if (owner.unit?.includes('microk8s')) return 'Remove MicroK8s with `sudo snap remove microk8s`';
  if (owner.name === 'docker-proxy') return 'Stop the container that publishes it (see `docker ps`)';
  return owner.unit ? `Stop it with \`sudo systemctl disable --now ${owner.unit}\`` : 'Stop it';
}

export const clusterPorts: Check = (situation) => {
  const { type, role, facts, settings, present } = situation;
  if (type !== 'k3s') return undefined;
  const ports = [...(role === 'server' ? SERVER_PORTS : WORKER_PORTS), ...(runsEtcd(situation) ? ETCD_PORTS : [])];
  const isForeign = ({ owner }: Listener): boolean => !!owner?.unit && !owner.unit.startsWith('k3s');
  const taken = [
    ...listenersOn(ports, 'tcp', facts),
    ...listenersOn([settings.wireguard ? WIREGUARD_PORT : VXLAN_PORT], 'udp', facts),
  ].filter((listener) => !present || isForeign(listener));
  if (taken.length === 0) return pass('port.cluster', "No other program has k3s's ports.");
  return taken.map((listener) =>
    fail(
      `port.${listener.port}`,
      `k3s needs port ${listener.port}/${listener.protocol}, and ${holder(listener)} has it.`,
      `${howToFree(listener)}.`,
    ),
  );
};

export const ingressPorts: Check = ({ type, role, facts, settings, present }) => {
  if (type !== 'k3s' || settings.ingress === false) return undefined;
  const taken = listenersOn(INGRESS_PORTS, 'tcp', facts);
  if (taken.length === 0) return pass('port.ingress', `Ports ${listed(INGRESS_PORTS)} are free for the ingress.`);
  return taken.map((listener) => {
    const id = `port.${listener.port}`;
    const keep = isFirstServer({ role, settings })
      ? 'Keep it with --no-ingress'
      : `If the cluster has no ingress, pass --skip-check ${id}`;
    return (present ? warn : fail)(
      id,
      `${holder(listener)} serves port ${listener.port}. k3s's ingress takes that port's traffic, with no error.`,
      `${keep}. Otherwise: ${howToFree(listener)}.`,
    );
  });
};
