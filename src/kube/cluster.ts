import { gunzipSync, gzipSync } from 'node:zlib';
import { once, withTimeout } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { Receipt, type ReceiptStore } from '../engine/receipt.ts';
import type { ClusterType } from '../settings/table/cluster.ts';
import { Kube } from './client.ts';
import type { ClusterAccess } from './kubeconfig.ts';
import { type Lease, takeLease } from './lease.ts';
import { CONFIG_MAPS, type ConfigMap, NAMESPACES, named, OURS } from './objects.ts';

export const CLUSTER_RECEIPT = named(CONFIG_MAPS, 'slipway-receipt', 'kube-system');

/** What an app may know of the distribution. */
export interface Capabilities {
  /** Slipway made the cluster, or is about to. */
  ours: boolean;
  /** Traefik comes with it. */
  ingress: boolean;
  metricsServer: boolean;
  /** LoadBalancer Services get an address. */
  loadBalancer: boolean;
  /** The settings of the bundled add-ons that the user has turned off, and that are therefore off by default. */
  declined?: string[];
  /** The user has turned its storage class off. */
  lacksStorage?: boolean;
}

/** The cluster that a plan is for. It may not exist yet, so nothing is contacted until a step asks. */
export class Cluster {
  private connected?: Kube;
  private lease?: Lease;
  private readonly losing = new AbortController();
  /** Fires, with the error as its reason, once another run has taken the Lease. */
  readonly leaseLost = this.losing.signal;

  constructor(
    readonly type: ClusterType,
    readonly access: ClusterAccess,
    public capabilities: Capabilities,
  ) {}

  private readonly connect = once(async () => {
    const kube = await Kube.connect(this.access);
    const uid = (await kube.get(NAMESPACES, 'kube-system'))?.metadata.uid;
    if (!uid) throw kube.connection.noApi('It has no kube-system namespace, as in the first moments of a new cluster.');
    this.connected = kube;
    return { kube, uid };
  });

  async kube(signal: AbortSignal): Promise<Kube> {
    return (await this.connect()).kube.until(signal);
  }

  /** The connection, even for a user who may not read the namespace kube-system. */
  async kubeWithoutUid(signal: AbortSignal): Promise<Kube> {
    return (this.connected ?? (await Kube.connect(this.access))).until(signal);
  }

  /** For reading outside a plan, where no step's deadline would end the wait or explain it. */
  async readWithin<T>(ms: number, signal: AbortSignal, read: (kube: Kube) => Promise<T>): Promise<T> {
    const deadline = withTimeout(ms, signal);
    const kube = await this.kube(deadline);
    return read(kube).catch((error) => {
      throw deadline.aborted && !signal.aborted ? kube.connection.tooSlow(ms) : error;
    });
  }

  /** The UID of kube-system, which tells clusters apart. */
  async uid(): Promise<string> {
    return (await this.connect()).uid;
  }

  /** The record that lives in the cluster, so that any machine with the kubeconfig can rerun or uninstall. */
  readonly receipt = once(async (): Promise<Receipt> => {
    const { kube, uid } = await this.connect();
    return Receipt.open(configMapStore(kube), { type: this.type, name: this.type, uid });
  });

  private readonly hold = once(async (kube: Kube, signal: AbortSignal, command: string) => {
    this.lease = await takeLease(kube, signal, command, this.losing);
  });

  /** Takes the lease, once the cluster has answered, and throws if it has been lost since. */
  async guard(signal: AbortSignal, command: string): Promise<void> {
    if (this.connected) await this.hold(this.connected, signal, command);
    await this.lease?.confirm();
  }

  async release(): Promise<void> {
    await this.lease?.release();
    this.lease = undefined;
  }
}

function configMapStore(kube: Kube): ReceiptStore {
  const { name, namespace } = CLUSTER_RECEIPT.metadata;
  return {
    where: `ConfigMap ${namespace}/${name}`,
    read: async () => fromReceiptData(await kube.get(CONFIG_MAPS, name, namespace)),
    async write(text) {
      await kube.apply({
        ...CLUSTER_RECEIPT,
        metadata: { name, namespace, labels: OURS },
        ...toReceiptData(text),
      });
    },
    remove: () => kube.remove(CLUSTER_RECEIPT),
  };
}

const PLAIN = 'receipt.json';
const PACKED = 'receipt.json.gz';
/** Up to here it stays as people can read it. */
const PLAIN_BYTES = 64 * 1024;
/** What Kubernetes lets a ConfigMap hold. */
export const RECEIPT_BYTES = 1024 * 1024;

/** Far more than a receipt of that size holds, and far less than one of zeros would. */
const UNPACKED_BYTES = 64 * RECEIPT_BYTES;

type ReceiptFields = Pick<ConfigMap, 'data' | 'binaryData'>;

export function packedSize(receipt: unknown): number {
  return pack(receipt).length;
}

/** The fields of the ConfigMap that holds this receipt. */
export function toReceiptData(text: string): ReceiptFields {
  if (text.length <= PLAIN_BYTES) return { data: { [PLAIN]: text } };
  const packed = pack(JSON.parse(text));
  if (packed.length > RECEIPT_BYTES) throw receiptFull("The cluster's receipt is full: it may hold 1 MiB, compressed.");
  return { binaryData: { [PACKED]: packed.toString('base64') } };
}

export function fromReceiptData(stored: ReceiptFields | undefined): string | undefined {
  const packed = stored?.binaryData?.[PACKED];
  if (packed === undefined) return stored?.data?.[PLAIN];
  try {
    return gunzipSync(Buffer.from(packed, 'base64'), { maxOutputLength: UNPACKED_BYTES }).toString();
  } catch {
    // Damaged, as text that is not JSON is.
    return '';
  }
}

export function receiptFull(message: string): SlipwayError {
  return new SlipwayError('receipt-full', message, {
    fix: 'Put the bulk of the objects in a Helm chart, which takes one line there, or purge an app that is not needed.',
  });
}

function pack(receipt: unknown): Buffer {
  return gzipSync(JSON.stringify(receipt));
}
