import { isIP } from 'node:net';
import { join } from 'node:path';
import { findOpenRestore, restoreOperands } from '../../distros/journal.ts';
import { configuredTokens, optionsInForce } from '../../distros/k3s/in-force.ts';
import { installedRole } from '../../distros/k3s/layout.ts';
import { openRecord } from '../../distros/records.ts';
import { NOTHING_CHANGED, SlipwayError, usageError } from '../../engine/errors.ts';
import { commandLine } from '../../host/exec.ts';
import { readText } from '../../host/files.ts';
import { type Overrides, resolveSettings, toRemember } from '../../settings/resolve.ts';
import { type Backup, caHashOf, type K3sBackup, passwordOf, type VerifiedBackup } from '../format.ts';
import { requireVolumeDirectories, volumeRoots } from '../volumes.ts';

const MAKE_ROOM = 'Restore on another host, or first run `slipway uninstall --keep-data --uninstall-k3s` here.';

/** Refuses a host on which the backup could not start, or on which it would replace another cluster. */
export async function requireFittingHost({ backup, token = '' }: VerifiedBackup, givenToken?: string): Promise<void> {
  const options = await optionsInForce();
  if (options.has('datastore-endpoint')) {
    throw usageError(
      'restore-wrong-host',
      "k3s on this host has a datastore-endpoint, so it would never read a backup's datastore. Nothing was changed.",
      `Restore that database with its own tools, or remove that key from k3s's configuration. ${MAKE_ROOM}`,
    );
  }
  if (installedRole() === 'worker' || (options.has('server') && backup.k3s?.datastore === 'sqlite')) {
    throw usageError(
      'restore-wrong-host',
      'k3s on this host stores its data on another server, so a backup cannot be restored here. Nothing was changed.',
      MAKE_ROOM,
    );
  }
  const dataDir =
    options.get('data-dir')?.at(-1) ?? resolveSettings({}, installedRole() ? {} : backup.settings).dataDir;
  const open = await findOpenRestore(await openRecord({ type: 'k3s', name: 'k3s' }));
  const halfDone = open?.stage === 'unpacking' ? undefined : open;
  const roots = volumeRoots(options.get('data-dir')?.at(-1) ?? resolveSettings().dataDir, options);
  await requireVolumeDirectories(backup, [...roots, ...(halfDone?.volumeFolders ?? [])]);
  const own = await readText(join(dataDir, 'server/token'));
  // A token can be rotated, so clusters are compared by the CA hash at the start of the token.
  const isOther = halfDone
    ? halfDone.caHash && halfDone.caHash !== caHashOf(token)
    : own && caHashOf(own) !== caHashOf(token);
  const operands = halfDone && restoreOperands(halfDone);
  const finish =
    operands && `Finish the interrupted restore with \`${commandLine(['slipway', 'restore', ...operands])}\` first.`;
  const isMixed =
    finish && halfDone.stage === 'replacing' && halfDone.volumeFolders.length > 0 && !backup.k3s?.volumeFolders;
  if (isMixed && !isOther) {
    const message = `An interrupted restore may have replaced some volumes, and this backup has none. ${NOTHING_CHANGED}`;
    throw new SlipwayError('transaction-open', message, { fix: finish });
  }
  if (isOther) {
    throw usageError(
      'backup-token-mismatch',
      "This host has another cluster, whose token differs from the backup's. Nothing was changed.",
      finish || MAKE_ROOM,
    );
  }
  const demanded = [givenToken ?? [], await configuredTokens(options)].flat();
  if (demanded.every((each) => passwordOf(each) === passwordOf(token))) return;
  throw usageError(
    'backup-token-mismatch',
    "K3S_TOKEN or k3s's configuration sets a token that differs from the backup's. Only the backup's token can decrypt its datastore. Nothing was changed.",
    'Unset K3S_TOKEN, and remove `token` from /etc/rancher/k3s/config.yaml. The backup contains its own token.',
  );
}

/** The backup's settings, without those that applied only to the old host. */
export function settingsToRestore(backup: Backup, k3s: K3sBackup): Overrides {
  const saved = toRemember(resolveSettings({}, backup.settings), 'host') as Overrides;
  const {
    nodeIp: _address,
    nodeExternalIp: _external,
    server: _server,
    distroConfig: _file,
    publicAddress,
    ...lasting
  } = saved;
  const { nodeName, dataDir, podCidr, serviceCidr, ...changeable } = lasting;
  return {
    ...changeable,
    // The node keeps its name on a new host, because its volumes and pods are pinned to that name.
    ...(!installedRole() && { nodeName, dataDir, podCidr, serviceCidr }),
    ...(publicAddress && !isIP(publicAddress) && { publicAddress }),
    kubernetesVersion: k3s.version,
    clusterInit: k3s.datastore === 'etcd',
    // Data that an uninstall kept on this host may belong to another cluster.
    fresh: true,
  };
}
