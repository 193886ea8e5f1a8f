// Renews the copies of k3s's admin certificate that installs have added to users' kubeconfigs.

import { createPrivateKey, X509Certificate } from 'node:crypto';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { SlipwayError, withEvidence } from '../../../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../../../engine/plan.ts';
import { readText } from '../../../host/files.ts';
import { userOwning } from '../../../host/user.ts';
import { kubeconfigEnd } from '../../../kube/expiry.ts';
import { entryFrom, KubeconfigFile } from '../../../kube/kubeconfig-entry.ts';
import type { LocalCluster } from '../../distro.ts';
import { userEntries } from '../../user-kubeconfig.ts';
import { ADMIN_KUBECONFIG } from '../layout.ts';

type ClientPair = Partial<Record<'client-certificate-data' | 'client-key-data', string>>;

/** Only an entry that has an earlier admin key gets the new one. Credentials that the user added are not replaced. */
function isEarlierAdmin(held: ClientPair, admin: ClientPair, authority: string): boolean {
  const decode = (data = ''): Buffer => Buffer.from(data, 'base64');
  try {
    const old = new X509Certificate(decode(held['client-certificate-data']));
    return (
      old.subject === new X509Certificate(decode(admin['client-certificate-data'])).subject &&
      old.verify(new X509Certificate(authority).publicKey) &&
      old.checkPrivateKey(createPrivateKey(decode(held['client-key-data'])))
    );
  } catch {
    return false;
  }
}

/** Each file is read and written as its owner. An entry that the owner has removed is not added again. */
export function renewEntrySteps({ receipt, settings }: LocalCluster, adminFile = ADMIN_KUBECONFIG): Step[] {
  return userEntries(receipt).map(({ file: path, context }, index) => {
    const read = async (): Promise<{ skip: string } | { file: KubeconfigFile; wanted?: ClientPair }> => {
      const [admin = '', authority = ''] = await Promise.all(
        [adminFile, join(settings.dataDir, 'server/tls/client-ca.crt')].map(readText),
      );
      if (!(Number(kubeconfigEnd(admin)) > Date.now())) return { skip: 'k3s has no valid certificate to copy' };
      const owner = userOwning(path);
      if (!owner) return { skip: 'its owner has no account on this host' };
      const file = await KubeconfigFile.open(path, owner);
      const [held, wanted] = [file.credentialsOf(context), entryFrom(admin, context).users.user] as ClientPair[];
      if (!held || !wanted) return { skip: 'that context no longer exists' };
      if (isDeepStrictEqual({ ...held, ...wanted }, held)) return { file };
      return isEarlierAdmin(held, wanted, authority) ? { file, wanted } : { skip: 'it has other credentials now' };
    };
    // An error in one user's file must not prevent the renewal of the other files.
    const passOver = (error: unknown, { warn }: Activity): { skip: string } => {
      if (!(error instanceof SlipwayError)) throw error;
      warn('kubeconfig.entry', `Context ${context} in ${path} is not renewed. ${withEvidence(error)} ${error.fix}`);
      return { skip: 'that file cannot be changed' };
    };
    return {
      id: `certificates.kubeconfig${index > 0 ? `-${index + 1}` : ''}`,
      title: `Renew context ${context} in ${path}`,
      async inspect(activity) {
        const found = await read().catch((error) => passOver(error, activity));
        return 'skip' in found ? found : doneIf(!found.wanted);
      },
      async apply(activity) {
        const found = await read();
        if ('skip' in found || !found.wanted) return;
        found.file.putCredentials(context, found.wanted);
        await found.file.save({ backUp: false }).catch((error) => passOver(error, activity));
      },
    };
  });
}
