// One sequence: which operations apply, how a command may end, and when the rule is checked.
import assert from 'node:assert';
import { waitFor } from '../../lab/index.ts';
import { changed } from '../support/slipway.ts';
import { Model } from './model.ts';
import {
  isOneOf,
  type Kill,
  type Kind,
  kindOf,
  type Layout,
  type Machine,
  type Operation,
  type Setup,
  stepToKill,
} from './operations.ts';
import { type Group, type KeptSet, NEW, type World } from './world.ts';

const WITH_ADVICE = ['uninstall-unfinished', 'transaction-open', 'kept-data-in-use'];
const REFUSALS = ['backup-token-mismatch', 'nothing-to-back-up', 'nothing-to-upgrade'];
/** Once one of these has succeeded, it is known whether there is a cluster, and nothing is unfinished. */
const settles = (kind: Kind) => isOneOf(kind, 'install', 'fresh', 'keep', 'remove', 'restore', 'upgrade');
const picked = <T>(among: T[], { pick }: Operation) => among[pick % among.length];

export class Sequence {
  readonly ran: Operation[] = [];
  readonly trace: string[] = [];
  readonly count = { commands: 0, kills: 0, creations: 0, files: 0 };
  private readonly model = new Model();
  private readonly hasCluster = { server: false, worker: false };
  private readonly kept: Record<Machine, KeptSet[]> = { server: [], worker: [] };
  /** `orphaned` is a worker whose server has been removed or restored. */
  private worker: 'new' | 'joined' | 'orphaned' = 'new';
  /** From a kill until a command settles it. `line` is the command that would. */
  private doubt?: { on: Machine; line?: string; isDeleting?: boolean };

  constructor(
    private readonly world: World,
    private readonly setup: Setup,
  ) {}

  async run(operations: Operation[]) {
    for (const drawn of operations) {
      if (this.count.commands >= this.setup.commands) break;
      const operation = this.setup.joins ? drawn : { ...drawn, on: 'server' as const };
      if (!this.applies(operation)) continue;
      this.ran.push(operation);
      await this.perform(operation);
    }
    for (let tries = 0; this.doubt; tries++) {
      assert(tries < 3, 'The advice leads nowhere');
      await this.settle(this.doubt.on, tries === 0 ? this.doubt.line : undefined);
    }
    // Only a write after reattaching shows that volumes still share their directories, with each other and the user.
    if (this.kept.server.some(({ reattach }) => reattach) && this.count.creations < this.setup.creations)
      await this.command('server', this.lineOf({ kind: 'install', on: 'server', pick: 0 }));
    await this.write(this.groups());
  }

  private groups() {
    return [...new Set(this.model.live().map(({ group }) => group))];
  }

  private applies({ kind, on, isEager }: Operation): boolean {
    const { setup, count, doubt, hasCluster, worker } = this;
    const isWhole = hasCluster.server && !doubt;
    if (isWhole && setup.joins && worker === 'new') return kind === 'install' && on === 'worker';
    if (isWhole && this.groups().length === 0) return kind === 'claim';
    if (kind === 'reboot') return setup.reboots && hasCluster.server;
    if (isOneOf(kind, 'claim', 'write', 'delete'))
      return this.groups().length > 0 && !doubt?.isDeleting && !isOneOf(this.ran.at(-1)?.kind, kind, 'claim');

    // People seldom run the same command again, and the crash test does that already.
    if (doubt && (doubt.on !== on || (!isEager && isOneOf(kind, 'backup', kindOf(doubt.line ?? ''))))) return false;
    if (kind === 'purge') return this.kept[on].length > 0;
    const mayRun = hasCluster[on] || !!doubt?.line;
    if (on === 'worker') {
      if (kind !== 'install') return mayRun && isOneOf(kind, 'keep', 'remove');
      return hasCluster.server && (hasCluster.worker ? !!doubt && worker === 'joined' : true);
    }
    const mayCreate = count.creations < setup.creations;
    if (isOneOf(kind, 'backup', 'restore', 'upgrade') && setup.type === 'kind') return false;
    if (kind === 'install') return isWhole ? isEager : mayRun || mayCreate;
    if (kind === 'fresh') return mayCreate && this.kept.server.some(({ reattach }) => reattach);
    if (kind === 'restore') return this.model.backups.size > 0 && (mayRun || mayCreate);
    if (kind === 'backup') return mayRun && (isEager || this.model.backups.size === 0);
    if (kind === 'upgrade') return mayRun && (this.world.version !== NEW || !!doubt);
    if (!isOneOf(kind, 'keep', 'remove')) return mayRun;
    // The last cluster stays until near the end. With none, an uninstall must leave what was kept alone.
    if (mayRun) return mayCreate || !!doubt || setup.commands - count.commands <= 2;
    return count.commands > 0 && (!mayCreate || isEager);
  }

  private lineOf(operation: Pick<Operation, 'kind' | 'on' | 'pick'>): string {
    const { type, hasWorker } = this.setup;
    const ofKind = type === 'kind' ? ` --distro-config kind.yaml --workers ${Number(hasWorker)}` : '';
    const install = operation.on === 'worker' ? 'join-worker' : `install --no-agent --cluster-type ${type}${ofKind}`;
    const uninstall = `uninstall --force --cluster-type ${type}`;
    return {
      install,
      fresh: `${install} --fresh`,
      keep: `${uninstall} --uninstall-k3s --keep-data`,
      remove: `${uninstall} --uninstall-k3s`,
      'keep-agent': `${uninstall} --keep-data`,
      'remove-agent': uninstall,
      purge: `data purge ${picked(this.kept[operation.on], operation)?.name} --force`,
      backup: `backup --with-volumes --output /root/backup-${this.count.commands}.tgz --force`,
      restore: `restore ${picked([...this.model.backups.keys()], operation)} --force`,
      upgrade: `upgrade --kubernetes-version ${NEW} --force`,
    }[operation.kind];
  }

  private async perform(operation: Operation) {
    const { kind, on, kill } = operation;
    if (kind === 'reboot') return this.reboot('server');
    // Nothing is at stake before the first claim, and a restore needs a backup that was finished.
    const isSpared = this.count.files === 0 || (kind === 'backup' && operation.pick % 3 > 0);
    if (!isOneOf(kind, 'claim', 'write', 'delete'))
      return this.command(on, this.lineOf(operation), isSpared ? undefined : kill);
    try {
      if (kind === 'claim') await this.claim(operation.layouts);
      else if (kind === 'write') await this.write(this.groups());
      else await this.delete(operation);
    } catch (error) {
      // A killed command may have left the cluster on its way down.
      if (!this.doubt) throw error;
      this.trace.push('  which failed');
      await this.look();
    }
  }

  private async claim(drawn: Layout[]) {
    const { type, hasWorker, hasOwnInK3s, reboots } = this.setup;
    const hasJoined = type === 'kind' ? hasWorker : this.hasCluster.worker && this.worker === 'joined' && !this.doubt;
    const layouts = drawn.filter(
      (each) => each !== 'on-worker' && (each !== 'own-in-k3s' || (hasOwnInK3s && type === 'k3s')),
    );
    if (hasJoined) layouts.push('on-worker');
    if (reboots && !this.groups().some(({ layout }) => layout === 'with-pod')) layouts.push('with-pod');
    this.trace.push(`claims: ${layouts.join(', ')}`);
    const groups = await this.world.makeClaims(layouts, this.ran.length);
    this.model.view.claims = await this.world.claims();
    await this.write(groups);
  }

  /** Adds files through every claim, and erases each group's oldest, which a restore must then bring back. */
  private async write(among: Group[]) {
    const { model } = this;
    // The server still lists the claims of a worker that has left, but no pod can write to them.
    const hasLeft = this.setup.joins && !this.hasCluster.worker;
    const groups = among.filter(({ layout }) => !hasLeft || layout !== 'on-worker');
    const writers = groups.flatMap((group) => group.claims.map((claim) => ({ group, ...claim })));
    const files = [...writers, ...writers]
      .filter(({ name }) => model.view.claims.has(name))
      .map((writer) => ({ ...writer, file: `${++this.count.files}.canary` }));
    if (files.length === 0) return;
    const oldest = groups.flatMap((group) => model.live().find((canary) => canary.group === group) ?? []);
    this.trace.push(`write ${files[0].file} to ${files.at(-1).file}`);
    model.forget(({ name }) => oldest.some((each) => each.name === name), 'claim', 'own');
    await this.world.changeFiles(
      files.map(({ name, file }) => `${model.view.claims.get(name)}/${file}`),
      oldest.map(({ claim, file }) => model.view.claims.get(claim) + file),
    );
    for (const { group, file, offset } of files) model.written(group, file, offset);
    await this.look();
  }

  private async delete(operation: Operation) {
    const group = picked(this.groups(), operation);
    if (group.layout === 'with-pod') return;
    this.trace.push(`delete the claims of ${group.claims[0].name}`);
    this.model.forget((canary) => canary.group === group, 'claim');
    await this.world.deleteClaims(group);
    await this.look();
  }

  private async reboot(on: Machine) {
    this.trace.push(`reboot the ${on}`);
    await this.world.reboot(on);
    // Whether a node container starts again is up to Docker.
    if (this.setup.type === 'kind' && this.hasCluster.server) this.doubt ??= { on };
    await this.look();
  }

  /** `isAdvice` is for a command that Slipway has named, and that therefore has to succeed. */
  private async command(on: Machine, line: string, kill?: Kill, isAdvice = false) {
    const { world, model, doubt } = this;
    const kind = kindOf(line);
    const planned = kill && ((await world.slipway(on, `${line} --dry-run`)).json.steps ?? []);
    const id =
      kill &&
      stepToKill(
        kill,
        planned.flatMap(({ id, outcome }) => (outcome === 'planned' ? id : [])),
      );
    const withPod = this.groups().find(({ layout }) => layout === 'with-pod');
    if (id && withPod && kill.thenReboots && !doubt) await world.runPod(withPod.claims[0].name);

    const outcome = await world.slipway(on, line, id && { ...kill, id });
    const { code, json, stderr, wasSignalled } = outcome;
    const ending = wasSignalled ? `SIG${kill.signal} in ${id} at ${kill.when}` : (json.error?.code ?? `exit ${code}`);
    this.trace.push(`${on}$ slipway ${line}  # ${ending}`);
    this.count.commands++;
    model.heard(outcome);
    const insist = (holds: unknown, problem: string) => assert(holds, `${problem}:\n${stderr.slice(-3000)}`);
    insist(json.error?.code !== 'internal-error', 'An internal error');
    if (kind === 'upgrade') world.version = NEW;

    if (code !== 0 && !wasSignalled) {
      insist(!isAdvice, 'The advice failed');
      if (doubt && WITH_ADVICE.includes(json.error?.code)) {
        const advice = /`(?:sudo )?(slipway [^`]+)`/.exec(json.error.fix)?.[1];
        insist(advice, 'The refusal names no command');
        return this.follow(on, advice);
      }
      // Half a cluster may be of no use to a backup or an upgrade, but it can always be installed or removed.
      const isIdle = changed({ steps: json.steps ?? [] }).length === 0;
      const mayRefuse = doubt && isIdle && !isOneOf(kind, 'install', 'fresh', 'keep', 'remove');
      insist(mayRefuse || (REFUSALS.includes(json.error?.code) && (isIdle || doubt)), 'The command failed');
      return this.look(on);
    }

    const removed = model.ran(on, kind, line, outcome, !doubt);
    if (wasSignalled) {
      this.count.kills++;
      const isDeleting = doubt?.isDeleting || stderr.includes('step cluster.delete: started');
      this.doubt = { on, line: settles(kind) ? line : doubt?.line, isDeleting };
      if (this.setup.reboots && kill.thenReboots) await this.reboot(on);
    } else if (settles(kind)) this.settled(on, kind);
    await this.look(on, removed);
    if (kind === 'backup' && code === 0) model.backedUp(json.backup);
  }

  private settled(on: Machine, kind: Kind) {
    const isUp = !isOneOf(kind, 'keep', 'remove');
    if (on === 'server' && isUp && (!this.hasCluster.server || this.doubt?.isDeleting)) this.count.creations++;
    const isReplaced =
      on === 'server' && (!isUp || kind === 'restore' || this.doubt?.line?.match(/^(uninstall|restore)/));
    if (on === 'worker' && isUp) this.worker = 'joined';
    else if (isReplaced && this.worker === 'joined') this.worker = 'orphaned';
    this.hasCluster[on] = isUp;
    this.doubt = undefined;
  }

  private follow(on: Machine, advice: string) {
    const line = advice.replace(/^(sudo )?slipway /, '');
    return this.command(on, /^(install|join)|--force/.test(line) ? line : `${line} --force`, undefined, true);
  }

  /** Ends what is unfinished: as Slipway advises, or else with the same command, or else by asking for what is there. */
  private async settle(on: Machine, line?: string) {
    const [open] = (await this.world.dataList(on)).transactions;
    if (!open) {
      const kind = on === 'server' && this.hasCluster.server ? 'install' : 'keep';
      return this.command(on, line ?? this.lineOf({ kind, on, pick: 0 }));
    }
    const { code, json } = await this.world.slipway(on, 'status');
    assert(
      code !== 0 && json.findings.some(({ id }) => id === `transaction.${open.kind}`),
      `status hides the ${open.kind}`,
    );
    await this.follow(on, open.command);
  }

  /** Finds the canaries, and checks the rule unless a command is unfinished. One has just run on `after`. */
  private async look(after?: Machine, removed?: string[]) {
    const { world, model, doubt } = this;
    if (after) {
      const { kept, transactions } = await world.dataList(after);
      assert(doubt || transactions.length === 0, `A transaction is still open: ${JSON.stringify(transactions)}`);
      this.kept[after] = kept;
    }
    let claims = new Map();
    if (doubt) claims = await world.claims().catch(() => claims);
    else if (this.hasCluster.server) claims = await waitFor(() => world.claims(), { what: 'the cluster to answer' });
    const kept = this.kept.server;
    const named = [claims, ...kept.map((set) => set.claims)].flatMap((each) => [...each.values()]);
    model.see({ claims, kept, files: await world.canaries([...named, ...model.replaced]) });
    if (!doubt) model.check(removed);
  }
}
