import { completeSettings } from '../../distros/complete.ts';
import { settingsOfCluster } from '../../distros/k3s/join/cluster-config.ts';
import type { Role } from '../../distros/k3s/layout.ts';
import { versionSkew } from '../../distros/k3s/version-skew.ts';
import { isVersionOf } from '../../download/versions.ts';
import { SlipwayError, usageError } from '../../engine/errors.ts';
import { withoutUnset } from '../../engine/values.ts';
import { addressEntry, isIpv4, nodeAddresses, SHARED_NAT_ADDRESS } from '../../host/facts/addresses.ts';
import type { HostFacts } from '../../host/facts/types.ts';
import { type Overrides, parseSetting } from '../../settings/overrides.ts';
import { nameOf } from '../../settings/setting.ts';
import { keysOf, SETTINGS, type Settings } from '../../settings/table.ts';
import { askText } from '../prompts.ts';
import type { Session } from '../session.ts';
import type { Admitted } from './admission.ts';

interface Joining {
  role: Role;
  /** What was given, over what this host holds. */
  settings: Settings;
  /** The version that is on this host already. */
  installed?: string;
  facts: HostFacts;
  admitted: Admitted;
}

/** This node's settings, with what the cluster and the route to it decide. */
export async function nodeSettings(session: Session, joining: Joining): Promise<Settings> {
  const { settings, facts, admitted } = joining;
  const decided = withoutUnset({
    ...decidedByCluster(session, joining),
    server: admitted.server,
    kubernetesVersion: joining.installed ?? chooseVersion(session, joining),
    nodeIp: settings.nodeIp ?? (await addressOnRoute(session, joining)),
  });
  return completeSettings('k3s', { ...settings, ...decided, clusterType: 'k3s' }, facts);
}

function decidedByCluster(session: Session, { role, admitted }: Joining): Overrides {
  const decided = admitted.config ? settingsOfCluster(admitted.config) : {};
  for (const key of keysOf(decided as Record<string, never>)) {
    const given = session.overrides[key];
    if (given === undefined || given === decided[key]) continue;
    const message = `--${nameOf(key, SETTINGS[key])} is ${given}, but the cluster has ${decided[key]}.`;
    if (role === 'server')
      throw usageError('join-settings-differ', message, 'Leave it out: it is copied from the cluster.');
    session.warn(`${message} The cluster's counts.`);
  }
  return decided;
}

function chooseVersion(session: Session, { role, settings, facts, admitted }: Joining): string | undefined {
  const { version: onServer } = admitted;
  const { kubernetesVersion: insisted, k3sVersion: carried } = session.overrides;
  if (!onServer) {
    const version = completeSettings('k3s', settings, facts).kubernetesVersion;
    if (!insisted && !carried) {
      session.warn(
        `With this token the server's version cannot be read, so this ${role} gets k3s ${version}. If the server has another, set K3S_VERSION.`,
      );
    }
    return version;
  }
  if (insisted && !/^(stable|latest|v\d+\.\d+)$/.test(insisted)) {
    const skew = versionSkew(insisted, onServer);
    if (!skew) return insisted;
    throw new SlipwayError('join-version-mismatch', skew, {
      fix: "Leave --kubernetes-version out, to get the server's.",
    });
  }
  const asked = insisted ?? carried;
  if (asked && !isVersionOf(onServer, asked)) {
    session.warn(`The server runs k3s ${onServer}, so this worker gets that, and not ${asked}.`);
  }
  return onServer;
}

/** The kernel's own choice of source address, unless it is the one that every VM behind the same kind of NAT has. */
async function addressOnRoute(session: Session, { facts, admitted }: Joining): Promise<string | undefined> {
  const address = addressEntry(admitted.localAddress, facts)?.address;
  const others = nodeAddresses(facts).filter((each) => isIpv4(each.address) && each.address !== address);
  if (address !== SHARED_NAT_ADDRESS || others.length === 0) return address;
  const choices = others.map((each) => `${each.address} on ${each.interface}`).join(', or ');
  const message = `The server is reached from ${address}, at which no other node can reach this one. It also has ${choices}.`;
  if (!session.interactive) {
    throw usageError('join-address-ambiguous', message, 'Give --node-ip the address that the other nodes can reach.');
  }
  session.note(message);
  return parseSetting('nodeIp', await askText('Which address should the node use?', session.signal), 'The address');
}
