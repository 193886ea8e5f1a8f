import { X509Certificate } from 'node:crypto';
import { isLocalKubeconfig, K3S_KUBECONFIG } from './kubeconfig.ts';

/** The expiry time of the first certificate in a PEM text, or undefined if there is none. */
export function endOf(pem: string | undefined): Date | undefined {
  try {
    return pem ? new Date(new X509Certificate(pem).validTo) : undefined;
  } catch {
    return undefined;
  }
}

/** The expiry time of the client certificate in a kubeconfig that a distribution wrote. */
export function kubeconfigEnd(text: string | undefined): Date | undefined {
  return endOf(
    Buffer.from(/client-certificate-data"?: *"?([\w+/=]+)/.exec(text ?? '')?.[1] ?? '', 'base64').toString(),
  );
}

export function describeEnd(end: Date): string {
  return `${end.getTime() < Date.now() ? 'expired' : 'expires'} on ${end.toISOString().slice(0, 16).replace('T', ' ')} UTC`;
}

/** Returns advice on how to renew the certificates of a kubeconfig context. */
export function renewalOf(file: string, context: string): string {
  if (file === K3S_KUBECONFIG) return 'Run `slipway renew`, which restarts k3s and renews your own entry too.';
  if (isLocalKubeconfig(file))
    return 'Recreate the cluster: `slipway uninstall --uninstall-k3s --keep-data`, and then `slipway install`.';
  return context.startsWith('slipway-')
    ? "Run `slipway install` on the cluster's host, which rewrites this entry."
    : 'Get a new kubeconfig from the cluster. For k3s, run `slipway kubeconfig` on a server, or `slipway fleet apply --save-kubeconfig FILE`.';
}
