import { chown, realpath, stat, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { type Document, isMap, isSeq, parse } from 'yaml';
import type { User } from '../host/facts/types.ts';
import { draftOf, ifPresent, makeFolder, placeFile, removeFile, removeIfEmpty } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import { UsersFile } from '../host/users-files.ts';
import { LIMITS, readUserBytes, userText } from '../settings/input.ts';
import { parseUserYaml } from '../settings/yaml-file.ts';

const SECTIONS = { clusters: 'cluster', users: 'user', contexts: 'context' } as const;
type Section = keyof typeof SECTIONS;
type Item = Record<string, unknown> & { name: string };
type Kubeconfig = Partial<Record<Section, Item[] | null>> & { 'current-context'?: string };

/** One cluster, user and context, all under one name. */
type KubeconfigEntry = Record<Section, Item>;

const sections = Object.keys(SECTIONS) as Section[];

/** The first cluster and user of a distribution's own kubeconfig, renamed. */
export function entryFrom(adminKubeconfig: string, name: string): KubeconfigEntry {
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
    private readonly original: Buffer | undefined,
    private readonly document: Document,
    private readonly user: User | undefined,
  ) {}

  /** `user` is the one for whom root acts. */
  static async open(path: string, user?: User): Promise<KubeconfigFile> {
    const theirs = UsersFile.at(path, user);
    const original = theirs
      ? theirs.read()
      : (await ifPresent(stat(path))) && readUserBytes(path, 'kubeconfig', LIMITS.manifestBytes);
    const text = original ? userText(original, path, 'kubeconfig') : '';
    const { document, errorAtOffset } = parseUserYaml(text, `kubeconfig ${path}`);
    document.contents ??= document.createNode({ apiVersion: 'v1', kind: 'Config' });
    if (!isMap(document.contents)) {
      throw errorAtOffset(0, 'it is not a map of keys and values.', 'Correct it, or move it away.');
    }
    return new KubeconfigFile(path, original, document, user);
  }

  get exists(): boolean {
    return !!this.original;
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
  holds(entry: KubeconfigEntry): boolean {
    const found = (section: Section): Item | undefined =>
      this.items(section).find(({ name }) => name === entry[section].name);
    return (
      !!found('contexts') &&
      (['clusters', 'users'] as const).every((section) => isDeepStrictEqual(found(section), entry[section]))
    );
  }

  /** Whether the entry of this name is for the same cluster, told by its CA. */
  isSameCluster({ clusters: { name, cluster } }: KubeconfigEntry): boolean {
    const caOf = (fields: unknown): unknown =>
      (fields as Record<string, unknown> | undefined)?.['certificate-authority-data'];
    return (
      !!caOf(cluster) && caOf(this.items('clusters').find((item) => item.name === name)?.cluster) === caOf(cluster)
    );
  }

  put(entry: KubeconfigEntry, makeCurrent: boolean): void {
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

  async save({ backUp }: { backUp: boolean }): Promise<void> {
    if (backUp && this.original?.length) await this.write(`${this.path}.slipway-backup`, this.original);
    await this.write(this.path, this.document.toString({ lineWidth: 0, indentSeq: false }));
  }

  /** With a killed run's draft, and with its directory if that is then empty. */
  async remove(): Promise<void> {
    const theirs = UsersFile.at(this.path, this.user);
    if (theirs) return theirs.remove();
    for (const path of [this.path, draftOf(this.path)]) await removeFile(path);
    await removeIfEmpty(dirname(this.path));
  }

  /** A file that exists keeps its owner, and a new one is the user's. */
  private async write(path: string, content: string | Buffer): Promise<void> {
    const theirs = UsersFile.at(path, this.user);
    if (theirs) return theirs.write(content);
    const owner = isRoot() ? ((await ifPresent(stat(this.path))) ?? this.user) : undefined;
    await makeFolder(dirname(path));
    await placeFile(await realpath(path).catch(() => path), async (draft) => {
      await writeFile(draft, content, { mode: 0o600, flag: 'wx' });
      if (owner) await chown(draft, owner.uid, owner.gid);
    });
  }

  private get data(): Kubeconfig {
    return this.document.toJS() as Kubeconfig;
  }

  private items(section: Section): Item[] {
    const items = this.data[section];
    return Array.isArray(items) ? items.filter(Boolean) : [];
  }
}
