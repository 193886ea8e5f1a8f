import { chown, lstat, stat } from 'node:fs/promises';
import { isDeepStrictEqual } from 'node:util';
import { type Document, isMap, isSeq, parse } from 'yaml';
import { parseJson } from '../engine/values.ts';
import type { User } from '../host/facts/types.ts';
import { ifPresent } from '../host/files.ts';
import { isRoot } from '../host/paths.ts';
import { invokingUser } from '../host/user.ts';
import { UsersFile } from '../host/users-files.ts';
import { userText } from '../settings/input.ts';
import { parseUserYaml } from '../settings/yaml-file.ts';

const SECTIONS = { clusters: 'cluster', users: 'user', contexts: 'context' } as const;
type Section = keyof typeof SECTIONS;
type Item = Record<string, unknown> & { name: string };
type KubeconfigData = Partial<Record<Section, Item[] | null>> & { 'current-context'?: string };

/** One cluster, user and context, all under one name. */
type KubeconfigEntry = Record<Section, Item>;

const sections = Object.keys(SECTIONS) as Section[];

/** The first cluster and user of a distribution's own kubeconfig, renamed. */
export function entryFrom(adminKubeconfig: string, name: string): KubeconfigEntry {
  const { clusters, users } = parse(adminKubeconfig) as KubeconfigData;
  return {
    clusters: { name, cluster: clusters?.[0]?.cluster },
    users: { name, user: users?.[0]?.user },
    contexts: { name, context: { cluster: name, user: name } },
  };
}

/** The file is accessed as the sudo user if that user can change the path, and otherwise as this process's user. */
function fileAt(path: string, user?: User): UsersFile {
  const self = isRoot() ? { name: 'root', uid: 0, gid: 0, home: '/' } : invokingUser();
  return UsersFile.at(path, user) ?? new UsersFile(path, self);
}

/** A user's kubeconfig, edited in place so that their entries and comments stay as they are. */
export class KubeconfigFile {
  private constructor(
    readonly path: string,
    private readonly original: Buffer | undefined,
    private readonly document: Document,
    private readonly user: User | undefined,
  ) {}

  /** `user` is the user on whose behalf root is running. */
  static async open(path: string, user?: User): Promise<KubeconfigFile> {
    const original = fileAt(path, user).read();
    const text = original ? userText(original, path, 'kubeconfig') : '';
    const { document, errorAtOffset } = parseUserYaml(text, `kubeconfig ${path}`);
    document.contents ??= document.createNode({ apiVersion: 'v1', kind: 'Config' });
    if (!isMap(document.contents)) {
      throw errorAtOffset(0, 'it is not a map of keys and values.', 'Correct it, or move it to another path.');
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

  /** The context's fields are not compared, because the user may have set a namespace there. */
  holds(entry: KubeconfigEntry): boolean {
    const found = (section: Section): Item | undefined =>
      this.items(section).find(({ name }) => name === entry[section].name);
    return (
      !!found('contexts') &&
      (['clusters', 'users'] as const).every((section) => isDeepStrictEqual(found(section), entry[section]))
    );
  }

  /** Whether the entry with this name is for the same cluster, judging by its CA. */
  isSameCluster({ clusters: { name, cluster } }: KubeconfigEntry): boolean {
    const caOf = (fields: unknown): unknown =>
      (fields as Record<string, unknown> | undefined)?.['certificate-authority-data'];
    return (
      !!caOf(cluster) && caOf(this.items('clusters').find((item) => item.name === name)?.cluster) === caOf(cluster)
    );
  }

  put(entry: KubeconfigEntry, makeCurrent: boolean): void {
    for (const section of sections) {
      const index = this.indexOf(section, entry[section].name);
      if (index >= 0 && section === 'contexts') continue;
      if (this.items(section).length === 0) this.document.set(section, this.document.createNode([]));
      const node = this.document.createNode(entry[section]);
      if (index >= 0) this.document.setIn([section, index], node);
      else this.document.addIn([section], node);
    }
    if (makeCurrent) this.document.set('current-context', entry.contexts.name);
  }

  credentialsOf(user: string): unknown {
    return this.items('users').find(({ name }) => String(name) === user)?.user;
  }

  /** The other fields of the user entry, and the cluster and context entries, are not changed. */
  putCredentials(user: string, fields: object): void {
    for (const [field, value] of Object.entries(fields))
      this.document.setIn(['users', this.indexOf('users', user), 'user', field], value);
  }

  putProviderConfig(user: string, config: Record<string, unknown>): void {
    const index = this.indexOf('users', user);
    for (const [field, value] of index < 0 ? [] : Object.entries(config))
      this.document.setIn(['users', index, 'user', 'auth-provider', 'config', field], value);
  }

  /** If the entry was the current context, no other is selected, because that could point kubectl at production. */
  drop(name: string): void {
    for (const section of sections) {
      const index = this.indexOf(section, name);
      if (index >= 0 && isSeq(this.document.get(section))) this.document.deleteIn([section, index]);
    }
    if (this.currentContext === name) this.document.set('current-context', '');
  }

  requireEditable(): Promise<void> {
    return fileAt(this.path, this.user).requireEditable();
  }

  /** The file keeps its links, its owner and its mode, and a JSON file remains JSON. */
  async save({ backUp }: { backUp: boolean }): Promise<void> {
    const { path, original, document } = this;
    await this.requireEditable();
    const owner = (await ifPresent(stat(path))) ?? this.user;
    const giveAway = async ({ path: made, user }: UsersFile): Promise<void> => {
      if (owner && user.uid === 0) await chown(made, owner.uid, owner.gid);
    };
    if (backUp && original?.length) {
      const backup = fileAt(`${path}.slipway-backup`, this.user);
      await backup.write(original);
      await giveAway(backup);
    }
    const file = fileAt(path, this.user);
    await file.edit(
      parseJson(original?.toString())
        ? `${JSON.stringify(this.data, null, 2)}\n`
        : document.toString({ lineWidth: 0, indentSeq: false }),
    );
    if (!original) await giveAway(file);
  }

  /**
   * Removes the file, any temporary file from a killed run, and the directory if it is then empty. A link belongs to
   * the user, and is kept.
   */
  async remove(): Promise<void> {
    const status = await ifPresent(lstat(this.path));
    if (status && (status.isSymbolicLink() || status.nlink > 1)) return this.save({ backUp: false });
    fileAt(this.path, this.user).remove();
  }

  private get data(): KubeconfigData {
    return this.document.toJS() as KubeconfigData;
  }

  /** Returns the index in the file's list, which may contain empty items. */
  private indexOf(section: Section, name: string): number {
    return [this.data[section]].flat().findIndex((item) => item && String(item.name) === name);
  }

  private items(section: Section): Item[] {
    const items = this.data[section];
    return Array.isArray(items) ? items.filter(Boolean) : [];
  }
}
