import { isDeepStrictEqual } from 'node:util';
import type { Receipt } from '../../engine/receipt.ts';
import { secret } from '../../engine/redact.ts';
import type { Values } from '../../engine/values.ts';
import { digestOf } from '../../kube/apply.ts';
import type { Kube } from '../../kube/client.ts';
import { CLUSTER_RECEIPT, type Cluster, packedSize, RECEIPT_BYTES, receiptFull } from '../../kube/cluster.ts';
import { decodeSecret, describe, encodeSecret, type KubeObject, named, SECRETS } from '../../kube/objects.ts';
import { type Inputs, isHidden } from './inputs.ts';
import { APP_LABEL, keyOf } from './inventory.ts';
import {
  APP_DETAILS,
  APP_FORMAT,
  APP_SECRETS,
  type AppDetails,
  type AppSecrets,
  type InventoryEntry,
  parseStored,
} from './record-format.ts';

type RecordKind = 'app' | 'prerequisite';

const SECRET_KEY = 'app.json';
/** The space in the receipt that is reserved for settings and inputs, so that they can be stored when it is full. */
const SPARE_BYTES = 32 * 1024;

/** Lists every app, or every prerequisite, in the cluster's receipt. */
export function recorded(receipt: Receipt, kind: RecordKind): (AppDetails & { name: string })[] {
  return receipt.made(kind).map(({ id, details }) => ({
    ...parseStored(APP_DETAILS, details, `The record of ${id} in ${receipt.where}`),
    name: id,
  }));
}

/** The stored state of one app: an entry in the cluster's receipt, and a Secret for confidential values. */
export class AppRecord {
  private constructor(
    readonly name: string,
    readonly kind: RecordKind,
    private readonly receipt: Receipt,
    private readonly kube: Kube,
    public details: AppDetails,
    private secrets: AppSecrets,
  ) {}

  static async open(cluster: Cluster, kind: RecordKind, name: string, signal: AbortSignal): Promise<AppRecord> {
    const [receipt, kube] = await Promise.all([cluster.receipt(), cluster.kube(signal)]);
    const stored = receipt.find(kind, name)?.details;
    const details: AppDetails = stored
      ? parseStored(APP_DETAILS, stored, `The record of ${name} in ${receipt.where}`)
      : { format: APP_FORMAT, state: 'installing', inputs: {}, prerequisites: [], parts: [], inventory: [] };
    const home = secretOf(kind, name);
    const text = decodeSecret(await kube.get(SECRETS, home.metadata.name, home.metadata.namespace))[SECRET_KEY];
    const secrets: AppSecrets = text
      ? parseStored(APP_SECRETS, text, describe(home))
      : { format: APP_FORMAT, inputs: {}, marks: {} };
    for (const value of Object.values(secrets.inputs)) if (typeof value === 'string') secret(value);
    return new AppRecord(name, kind, receipt, kube, details, secrets);
  }

  get exists(): boolean {
    return !!this.receipt.find(this.kind, this.name);
  }

  /** The value of the label on the objects that the app creates. */
  get owner(): string {
    return this.kind === 'app' ? this.name : `shared.${this.name}`;
  }

  get inputs(): Values {
    return { ...this.details.inputs, ...this.secrets.inputs };
  }

  holds(change: Partial<AppDetails>): boolean {
    return this.exists && isDeepStrictEqual(this.details, asJson({ ...this.details, ...change }));
  }

  update(change: Partial<AppDetails>): Promise<void> {
    this.details = asJson({ ...this.details, ...change });
    // Scope `app` is not used, since entries with that scope are removed together with the PipeOps agent.
    return this.receipt.record({ kind: this.kind, id: this.name, scope: 'cluster', details: asJson(this.details) });
  }

  remembers(values: Values): boolean {
    return isDeepStrictEqual(this.inputs, asJson(values));
  }

  async remember(inputs: Inputs, values: Values): Promise<void> {
    const where = (hidden: boolean): AppDetails['inputs'] =>
      asJson(Object.fromEntries(Object.entries(values).filter(([key]) => isHidden(inputs[key]) === hidden)));
    await this.updateSecrets({ inputs: where(true) });
    await this.update({ inputs: where(false) });
  }

  /** Whether the inventory contains exactly these entries. */
  tracks(entries: InventoryEntry[]): boolean {
    const known = new Map(this.details.inventory.map((entry) => [keyOf(entry), entry]));
    return entries.every((entry) => isDeepStrictEqual(known.get(keyOf(entry)), asJson(entry)));
  }

  lists(entry: InventoryEntry): boolean {
    return this.details.inventory.some((each) => keyOf(each) === keyOf(entry));
  }

  /** Adds entries to the inventory. Call this before creating the objects. */
  async track(entries: InventoryEntry[]): Promise<void> {
    if (this.tracks(entries)) return;
    await this.update({ inventory: this.inventoryWith(entries) });
  }

  /** Throws if the receipt has no space for these entries. `outcome` tells the user what has been changed so far. */
  requireRoom(entries: InventoryEntry[], outcome: string): void {
    const inventory = this.inventoryWith(entries);
    if (inventory.length === this.details.inventory.length) return;
    const others = this.receipt.made().filter(({ kind, id }) => kind !== this.kind || id !== this.name);
    if (packedSize([others, { ...this.details, inventory }]) <= RECEIPT_BYTES - SPARE_BYTES) return;
    const count = inventory.length.toLocaleString('en');
    throw receiptFull(
      `The cluster's install record is limited to 1 MiB, and cannot list the ${count} objects of ${this.name}. ${outcome}`,
    );
  }

  untrack(entries: InventoryEntry[]): Promise<void> {
    const gone = new Set(entries.map(keyOf));
    return this.update({ inventory: this.details.inventory.filter((entry) => !gone.has(keyOf(entry))) });
  }

  /** Whether a part whose effect cannot be inspected last ran with exactly these parameters. */
  isMarked(part: string, parameters: unknown): boolean {
    return this.secrets.marks[part] === digestOf(parameters);
  }

  mark(part: string, parameters: unknown): Promise<void> {
    return this.updateSecrets({ marks: { ...this.secrets.marks, [part]: digestOf(parameters) } });
  }

  clearMarks(): Promise<void> {
    return this.updateSecrets({ marks: {} });
  }

  async discard(): Promise<void> {
    await this.kube.remove(secretOf(this.kind, this.name));
    await this.receipt.forget(this.kind, this.name);
  }

  private inventoryWith(entries: InventoryEntry[]): InventoryEntry[] {
    return [...new Map([...this.details.inventory, ...entries].map((entry) => [keyOf(entry), entry])).values()];
  }

  private async updateSecrets(change: Partial<AppSecrets>): Promise<void> {
    const changed = { ...this.secrets, ...change };
    if (isDeepStrictEqual(changed, this.secrets)) return;
    const home = secretOf(this.kind, this.name);
    await this.kube.apply({
      ...home,
      metadata: { ...home.metadata, labels: { [APP_LABEL]: this.owner } },
      data: encodeSecret({ [SECRET_KEY]: JSON.stringify(changed) }),
    });
    this.secrets = changed;
  }
}

function secretOf(kind: RecordKind, name: string): KubeObject {
  return named(SECRETS, `slipway-${kind}-${name}`, CLUSTER_RECEIPT.metadata.namespace);
}

/** Returns the value as it will be read back from JSON, without undefined fields. */
function asJson<T>(value: unknown): T {
  return JSON.parse(JSON.stringify(value));
}
