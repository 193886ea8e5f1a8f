import { readFile, stat } from 'node:fs/promises';
import { isDeepStrictEqual } from 'node:util';
import { type Document, isMap, isSeq, parse } from 'yaml';
import { ifPresent, type Owner, writeAtomically } from '../host/files.ts';
import { LIMITS, readUserFile } from '../settings/input.ts';
import { parseUserYaml } from '../settings/yaml-file.ts';

const SECTIONS = { clusters: 'cluster', users: 'user', contexts: 'context' } as const;
type Section = keyof typeof SECTIONS;
type Item = Record<string, unknown> & { name: string };
type Kubeconfig = Partial<Record<Section, Item[] | null>> & { 'current-context'?: string };

/** One cluster, user and context, all under one name. */
export type Entry = Record<Section, Item>;

const sections = Object.keys(SECTIONS) as Section[];

/** The first cluster and user of a distribution's own kubeconfig, renamed. */
export function entryFrom(adminKubeconfig: string, name: string): Entry {
  const { clusters, users } = parse(adminKubeconfig) as Kubeconfig;
  return {
    clusters: { name, cluster: clusters?.[0]?.cluster },
    users: { name, user: users?.[0]?.user },
    contexts: { name, context: { cluster: name, user: name } },
  };
}

/** A user's kubeconfig, edited in place so that their entries and comments stay as they are. */
export class KubeconfigFile {
  private constructor(
    readonly path: string,
    readonly exists: boolean,
    private readonly document: Document,
  ) {}

  static async open(path: string): Promise<KubeconfigFile> {
    const exists = !!(await ifPresent(stat(path)));
    const text = exists ? readUserFile(path, 'kubeconfig', LIMITS.manifestBytes) : '';
    const { document, errorAtOffset } = parseUserYaml(text, `kubeconfig ${path}`);
    document.contents ??= document.createNode({ apiVersion: 'v1', kind: 'Config' });
    if (!isMap(document.contents)) {
      throw errorAtOffset(0, 'it is not a map of keys and values.', 'Correct it, or move it away.');
    }
    return new KubeconfigFile(path, exists, document);
  }

  get currentContext(): string | undefined {
    return this.data['current-context'] || undefined;
  }

  get contextNames(): string[] {
    return this.items('contexts').map(({ name }) => String(name));
  }

  get isEmpty(): boolean {
    return sections.every((section) => this.items(section).length === 0);
  }

  uses(name: string): boolean {
    return sections.some((section) => this.items(section).some((item) => item.name === name));
  }

  /** The user may have set a namespace in the context, which is theirs to keep. */
  holds(entry: Entry): boolean {
    const found = (section: Section): Item | undefined =>
      this.items(section).find(({ name }) => name === entry[section].name);
    return (
      !!found('contexts') &&
      (['clusters', 'users'] as const).every((section) => isDeepStrictEqual(found(section), entry[section]))
    );
  }

  /** Whether the entry of this name is for the same cluster, told by its CA. */
  isSameCluster({ clusters: { name, cluster } }: Entry): boolean {
    const caOf = (fields: unknown): unknown =>
      (fields as Record<string, unknown> | undefined)?.['certificate-authority-data'];
    return (
      !!caOf(cluster) && caOf(this.items('clusters').find((item) => item.name === name)?.cluster) === caOf(cluster)
    );
  }

  put(entry: Entry, makeCurrent: boolean): void {
    for (const section of sections) {
      const index = this.items(section).findIndex(({ name }) => name === entry[section].name);
      if (index >= 0 && section === 'contexts') continue;
      if (this.items(section).length === 0) this.document.set(section, this.document.createNode([]));
      const node = this.document.createNode(entry[section]);
      if (index >= 0) this.document.setIn([section, index], node);
      else this.document.addIn([section], node);
    }
    if (makeCurrent) this.document.set('current-context', entry.contexts.name);
  }

  /** If it was the current context there is then none: choosing another could aim kubectl at production. */
  drop(name: string): void {
    for (const section of sections) {
      const index = this.items(section).findIndex((item) => item.name === name);
      if (index >= 0 && isSeq(this.document.get(section))) this.document.deleteIn([section, index]);
    }
    if (this.currentContext === name) this.document.set('current-context', '');
  }

  /** Returns the backup's path, if there was anything to back up. A file that exists keeps its owner. */
  async save(newOwner: Owner | undefined, { backUp }: { backUp: boolean }): Promise<string | undefined> {
    const status = await ifPresent(stat(this.path));
    const owner = newOwner && status ? { uid: status.uid, gid: status.gid } : newOwner;
    const backup = backUp && status?.size ? `${this.path}.slipway-backup` : undefined;
    if (backup) await writeAtomically(backup, await readFile(this.path), { owner });
    await writeAtomically(this.path, this.document.toString({ lineWidth: 0, indentSeq: false }), { owner });
    return backup;
  }

  private get data(): Kubeconfig {
    return this.document.toJS() as Kubeconfig;
  }

  private items(section: Section): Item[] {
    const items = this.data[section];
    return Array.isArray(items) ? items.filter(Boolean) : [];
  }
}
