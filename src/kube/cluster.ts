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

/** The properties of the distribution that an app may depend on. */
export interface Capabilities {
  /** Slipway created the cluster, or is about to create it. */
  ours: boolean;
  /** The distribution includes Traefik. */
  ingress: boolean;
  metricsServer: boolean;
  /** LoadBalancer Services get an address. */
  loadBalancer: boolean;
  /** The settings for bundled add-ons that the user disabled in the distribution. These settings default to off. */
  declined?: string[];
  /** The user disabled the distribution's StorageClass. */
  lacksStorage?: boolean;
}

/** The cluster that a plan targets. It may not exist yet, so there is no connection until a step needs one. */
export class Cluster {
  private connected?: Kube;
  private lease?: Lease;
  private readonly losing = new AbortController();
  /** Aborts, with the error as its reason, when another Slipway process has taken the Lease. */
  readonly leaseLost = this.losing.signal;

  constructor(
    readonly type: ClusterType,
    readonly access: ClusterAccess,
    public capabilities: Capabilities,
  ) {}

  private readonly connect = once(async () => {
    const kube = await Kube.connect(this.access);
    const uid = (await kube.get(NAMESPACES, 'kube-system'))?.metadata.uid;
    if (!uid)
      throw kube.connection.noApi(
        'It has no kube-system namespace, which is normal in the first seconds of a new cluster.',
      );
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

  /** Reads with a timeout. Use this outside a plan, where no step timeout ends the wait or explains it. */
  async readWithin<T>(ms: number, signal: AbortSignal, read: (kube: Kube) => Promise<T>): Promise<T> {
    const deadline = withTimeout(ms, signal);
    const kube = await this.kube(deadline);
    return read(kube).catch((error) => {
      throw deadline.aborted && !signal.aborted ? kube.connection.tooSlow(ms) : error;
    });
  }

  /** The UID of kube-system, which identifies the cluster. */
  async uid(): Promise<string> {
    return (await this.connect()).uid;
  }

  /** The receipt is stored in the cluster, so that any machine with the kubeconfig can rerun or uninstall. */
  readonly receipt = once(async (): Promise<Receipt> => {
    const { kube, uid } = await this.connect();
    return Receipt.open(configMapStore(kube), { type: this.type, name: this.type, uid });
  });

  private readonly hold = once(async (kube: Kube, signal: AbortSignal, command: string) => {
    this.lease = await takeLease(kube, signal, command, this.losing);
  });

  /** Acquires the Lease once the cluster is connected, and throws if the Lease was lost later. */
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
/** Up to this size, the receipt is stored uncompressed so that people can read it. */
const PLAIN_BYTES = 64 * 1024;
/** The Kubernetes size limit for a ConfigMap. */
export const RECEIPT_BYTES = 1024 * 1024;

/** This limit is far above the size of a real receipt, and far below that of a decompression bomb. */
const UNPACKED_BYTES = 64 * RECEIPT_BYTES;

type ReceiptFields = Pick<ConfigMap, 'data' | 'binaryData'>;

export function packedSize(receipt: unknown): number {
  return pack(receipt).length;
}

/** Returns the ConfigMap fields that store this receipt. */
export function toReceiptData(text: string): ReceiptFields {
  if (text.length <= PLAIN_BYTES) return { data: { [PLAIN]: text } };
  const packed = pack(JSON.parse(text));
  if (packed.length > RECEIPT_BYTES)
    throw receiptFull("The cluster's install record is full: its limit is 1 MiB, compressed.");
  return { binaryData: { [PACKED]: packed.toString('base64') } };
}

export function fromReceiptData(stored: ReceiptFields | undefined): string | undefined {
  const packed = stored?.binaryData?.[PACKED];
  if (packed === undefined) return stored?.data?.[PLAIN];
  try {
    return gunzipSync(Buffer.from(packed, 'base64'), { maxOutputLength: UNPACKED_BYTES }).toString();
  } catch {
    // The caller treats an empty text as a corrupt receipt, like any text that is not JSON.
    return '';
  }
}

export function receiptFull(message: string): SlipwayError {
  return new SlipwayError('receipt-full', message, {
    fix: 'Move most of the objects into a Helm chart, which needs only one entry in the install record, or purge an app that is not needed.',
  });
}

function pack(receipt: unknown): Buffer {
  return gzipSync(JSON.stringify(receipt));
}
