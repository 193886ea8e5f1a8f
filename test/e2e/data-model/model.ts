// The rule: each byte is where the last successful command said that it is, or a command listed it as removed and was
// confirmed. A command that did not finish adds to the places where a canary may be, and the next look settles it.
import assert from 'node:assert';
import { isOneOf, type Kind, type Machine } from './operations.ts';
import type { Claims, Group, KeptSet, Location, Outcome } from './world.ts';

/** From the most exact to the least. */
const PLACES = {
  own: "in the user's own directory",
  claim: 'in its claim',
  kept: 'where `data list` says, kept for the next install',
  aside: 'where `data list` says, set aside',
  replaced: 'in the directory that a restore named',
  loose: 'anywhere, since no command has removed it',
  gone: 'removed',
};
type Place = keyof typeof PLACES;

/** One file, as seen through one claim, at `file` below the claim's directory. */
type Canary = { name: string; group: Group; claim: string; file: string; places: Set<Place>; seenAt: Location[] };
export type View = { claims: Claims; kept: KeptSet[]; files: Location[] };

const MOVES: Partial<Record<Kind, Partial<Record<Place, Place[]>>>> = {
  install: { kept: ['claim'] },
  upgrade: { kept: ['kept', 'claim'] },
  fresh: { kept: ['aside'] },
  keep: { claim: ['kept'] },
  restore: { kept: ['aside'], claim: ['claim', 'replaced'] },
};

const isIn = (file: Location, directory: Location) => `${file}/`.startsWith(`${directory.replace(/\/$/, '')}/`);

/** Reads the lists from what was printed, since a killed command leaves no JSON. */
function listed(title: string, on: Machine, { stderr }: Outcome) {
  const text = (stderr.match(new RegExp(`^${title}:\n(  .*\n)+`, 'gm')) ?? []).join('');
  const claims = [...text.matchAll(/volume shop\/([\w-]+)/g)].map(([, name]) => name);
  // Paths with one parent are listed as `in PARENT: NAME, NAME`.
  const paths = [...text.matchAll(/ (\/[^\s,;:]+)(?:: (.*))?/g)].flatMap(
    ([, path, names]) => names?.split(', ').map((name) => `${path}/${name}`) ?? path,
  );
  return { claims, directories: paths.map((path) => `${on}:${path}`) };
}

export class Model {
  canaries: Canary[] = [];
  view: View = { claims: new Map(), kept: [], files: [] };
  readonly backups = new Map<string, { claims: string[]; canaries: Canary[] }>();
  /** The directories in which restores said that they keep what they replaced. */
  readonly replaced: Location[] = [];

  /** Those that can be read through their claims now. */
  live() {
    return this.canaries.filter((canary) => canary.places.has('claim') && this.isAt(canary, 'claim'));
  }

  /** A file that is written while a command is unfinished may go wherever that command takes the others. */
  written(group: Group, name: string, offset: string) {
    const places = this.canaries.flatMap(({ places }) => (places.has('claim') ? [...places] : []));
    if (places.includes('replaced')) places.push('loose');
    const add = (claim: string, file: string, places: Place[]) =>
      this.canaries.push({ name, group, claim, file, places: new Set(places), seenAt: [] });
    for (const reader of group.claims.filter((reader) => offset.startsWith(reader.offset)))
      add(reader.name, `${offset.slice(reader.offset.length)}/${name}`, ['claim', ...places]);
    if (group.own) add(group.claims[0].name, `/${name}`, ['own']);
  }

  /** For what the user erases. Copies that were set aside stay. */
  forget(isErased: (canary: Canary) => boolean, ...places: Place[]) {
    this.canaries = this.canaries.filter((each) => !isErased(each) || !places.some((place) => each.places.has(place)));
  }

  backedUp({ path, volumes }: { path: string; volumes: string[] }) {
    const isSaved = ({ claim }: Canary) => volumes.some((each) => isIn(this.view.claims.get(claim), `server:${each}`));
    this.backups.set(path, { claims: [...this.view.claims.keys()], canaries: this.live().filter(isSaved) });
  }

  /** Any command may finish a restore, and so be the one that names the directory. */
  heard({ stderr }: Outcome) {
    for (const [, path] of stderr.matchAll(/replaced.* (\/\S+?)\.?$/gm)) this.replaced.push(`server:${path}`);
  }

  /** `wasWhole` says that no earlier command is unfinished, so that this one could ask the cluster for its claims. */
  ran(on: Machine, kind: Kind, line: string, outcome: Outcome, wasWhole: boolean) {
    const isDone = outcome.code === 0;
    const backup = kind === 'restore' ? [...this.backups].find(([path]) => line.includes(path))?.[1] : undefined;
    const [removes, keeps] = [listed('This removes', on, outcome), listed('This keeps', on, outcome)];
    const purged =
      this.view.kept.find(({ name }) => line.split(' ').includes(name))?.reattach === false ? 'aside' : 'kept';

    for (const canary of this.canaries.filter(({ places }) => !places.has('own'))) {
      const { claim, group, places } = canary;
      const moves = (on === 'server' && MOVES[kind]) || {};
      const next = new Set([...places].flatMap((place) => moves[place] ?? place).concat(isDone ? [] : [...places]));
      // A claim that is younger than the backup goes with the datastore, and nothing replaces its directory.
      if (backup && places.has('claim') && !backup.claims.includes(claim)) next.add('loose');
      if (isOneOf(kind, 'remove', 'purge')) {
        const isTaken = on === 'worker' || (kind === 'purge' ? places.has(purged) : places.has('claim'));
        const isOutOfReach = group.own || (on === 'server' && canary.seenAt.some((file) => file.startsWith('worker:')));
        if (on === 'server' && isTaken && (isOutOfReach || keeps.claims.includes(claim))) next.add('loose');
        const hasNoClaim = places.has('replaced') || places.has('loose');
        const isNamed = removes.claims.includes(claim) && (isTaken || hasNoClaim);
        const isCovered = canary.seenAt.some((file) => removes.directories.some((directory) => isIn(file, directory)));
        if (isNamed || (isCovered && (hasNoClaim || (isTaken && !wasWhole)))) next.add('gone');
      }
      canary.places = next;
    }
    for (const canary of backup?.canaries ?? [])
      this.canaries.push({ ...canary, places: new Set<Place>(isDone ? ['claim'] : ['claim', 'gone']) });
    return isDone && kind === 'remove' && on === 'server' ? removes.claims : [];
  }

  see(view: View) {
    this.view = view;
    // The files without a claim that `data list` has shown stay where they are once the data is reattached.
    this.replaced.push(...view.kept.flatMap(({ files }) => files));
    for (const canary of this.canaries) {
      const copies = view.files.filter((file) => file.endsWith(`/${canary.name}`));
      if (copies.length > 0) canary.seenAt = copies;
    }
  }

  private isAt({ name, group, claim, file }: Canary, place: Place): boolean {
    const { claims, kept, files } = this.view;
    const copies = files.filter((each) => each.endsWith(`/${name}`));
    if (place === 'own') return copies.includes(group.own + file);
    if (place === 'claim') return copies.includes(claims.get(claim) + file);
    if (place === 'loose') return copies.length > 0;
    if (place === 'replaced') {
      const named = [...this.replaced, ...kept.flatMap(({ claims, files }) => [...claims.values(), ...files])];
      return copies.some((copy) => named.some((directory) => isIn(copy, directory)));
    }
    const sets = kept.filter(({ reattach, claims }) => reattach === (place === 'kept') && claims.has(claim));
    // The user's directory may be listed by its path in a node that is gone. Its bytes are checked as `own`.
    return place === 'gone' || sets.some(({ claims }) => group.own || copies.includes(claims.get(claim) + file));
  }

  /** The rule itself, for when no command is unfinished. `removed` are the claims that the last one said it erased. */
  check(removed: string[] = []) {
    const faults = new Map<string, string>();
    for (const canary of this.canaries) {
      const allowed = (Object.keys(PLACES) as Place[]).filter((place) => canary.places.has(place));
      const place = allowed.find((place) => this.isAt(canary, place));
      const found = this.view.files.filter((file) => file.endsWith(`/${canary.name}`)).join(' and ') || 'nowhere';
      const fault = `${canary.name} should be ${allowed.map((each) => PLACES[each]).join(', or ')}. Found: ${found}`;
      if (place) canary.places = new Set([place]);
      else faults.set(canary.claim, fault);
    }
    for (const claim of removed)
      if (this.view.kept.some(({ reattach, claims }) => reattach && claims.has(claim)))
        faults.set(claim, 'it was listed as removed, and is kept for the next install');
    assert(faults.size === 0, [...faults].map(([claim, fault]) => `shop/${claim}: ${fault}`).join('\n'));
    this.forget(() => true, 'gone');
  }
}
