import {
  type ClusterIdentity,
  isReceiptOf,
  type Made,
  parseReceipt,
  RECEIPT_FORMAT,
  type ReceiptData,
} from './receipt-format.ts';
import { VERSION } from './version.ts';

/** Where a receipt lives: a file on the host, or a ConfigMap in the cluster. Writes are atomic. */
export interface ReceiptStore {
  where: string;
  read(): Promise<string | undefined>;
  write(text: string): Promise<void>;
  remove(): Promise<void>;
}

const NOWHERE: ReceiptStore = {
  where: 'memory',
  read: async () => undefined,
  write: async () => {},
  remove: async () => {},
};

/** The record of one cluster: its settings without secrets, and what Slipway created rather than found. */
export class Receipt {
  private saving: Promise<void> = Promise.resolve();
  private discarded = false;

  private constructor(
    private readonly store: ReceiptStore,
    private data: ReceiptData,
    /** Its state when this run opened it. */
    readonly state: 'new' | 'read' | 'damaged',
  ) {}

  static async open(store: ReceiptStore, cluster: ClusterIdentity): Promise<Receipt> {
    const text = await store.read();
    const data = text === undefined ? undefined : parseReceipt(text, store.where);
    if (data && isReceiptOf(data, cluster)) return new Receipt(store, data, 'read');
    return new Receipt(store, blank(cluster), text === undefined ? 'new' : 'damaged');
  }

  /** For plans that leave nothing on this host to undo. */
  static unsaved(): Receipt {
    return new Receipt(NOWHERE, blank({ type: 'none', name: 'none' }), 'new');
  }

  get where(): string {
    return this.store.where;
  }

  get cluster(): ClusterIdentity {
    return this.data.cluster;
  }

  get settings(): ReceiptData['settings'] {
    return this.data.settings;
  }

  warnIfDamaged(caller: { warn(id: string, text: string): void }): void {
    if (this.state === 'damaged')
      caller.warn('receipt.damaged', `${this.where} is corrupt, so Slipway uses the live state instead.`);
  }

  made(kind?: string): Made[] {
    return this.data.made.filter((entry) => kind === undefined || entry.kind === kind);
  }

  find(kind: string, id: string): Made | undefined {
    return this.made(kind).find((entry) => entry.id === id);
  }

  get unfinished(): readonly string[] {
    return this.data.unfinished;
  }

  /** Whether an earlier run was stopped inside this step, so that its work may be incomplete. */
  isUnfinished(stepId: string): boolean {
    return this.data.unfinished.includes(stepId);
  }

  /** Records that Slipway created something, and replaces any earlier entry for it. */
  record(made: Made): Promise<void> {
    const known = this.find(made.kind, made.id);
    return this.update({
      made: known ? this.data.made.map((entry) => (entry === known ? made : entry)) : [...this.data.made, made],
    });
  }

  forget(kind: string, id: string): Promise<void> {
    return this.update({ made: this.data.made.filter((entry) => entry.kind !== kind || entry.id !== id) });
  }

  identify(cluster: Partial<ClusterIdentity>): Promise<void> {
    return this.update({ cluster: { ...this.data.cluster, ...cluster } });
  }

  remember(settings: ReceiptData['settings']): Promise<void> {
    return this.update({ settings });
  }

  begin(stepId: string): Promise<void> {
    return this.update({ unfinished: [...new Set([...this.data.unfinished, stepId])] });
  }

  finish(stepId: string): Promise<void> {
    return this.update({ unfinished: this.data.unfinished.filter((id) => id !== stepId) });
  }

  /** Deletes the receipt. Later updates in this run do not write it again. */
  async discard(): Promise<void> {
    this.discarded = true;
    await this.saving;
    await this.store.remove();
  }

  private update(change: Partial<ReceiptData>): Promise<void> {
    const changed = { ...this.data, ...change };
    if (this.discarded || JSON.stringify(changed) === JSON.stringify(this.data)) return this.saving;
    this.data = { ...changed, slipway: VERSION };
    // Steps run concurrently, and their writes must stay in order.
    const written = this.saving.then(() => this.store.write(`${JSON.stringify(this.data, null, 2)}\n`));
    this.saving = written.catch(() => {});
    return written;
  }
}

function blank(cluster: ClusterIdentity): ReceiptData {
  return { format: RECEIPT_FORMAT, slipway: VERSION, cluster, settings: {}, made: [], unfinished: [] };
}
