// The hosts of one sequence: it runs commands in them, does what a user does in between, and finds the canaries.
import assert from 'node:assert';
import { createHash } from 'node:crypto';
import { type Host, type Lab, quote, waitFor } from '../../lab/index.ts';
import { K3S_VERSIONS } from '../../lab/k3s/launcher.ts';
import { succeed } from '../support/slipway.ts';
import { claimSpec, workspace } from '../support/volumes.ts';
import type { Kill, Layout, Machine, Setup } from './operations.ts';

export const [NEW] = K3S_VERSIONS;
const [, OLD] = K3S_VERSIONS;
const K3S = '/var/lib/rancher/k3s';
const HOSTNAME = 'kubernetes.io/hostname';
const KIND_CONFIG = 'nodes: [{ role: control-plane, extraMounts: [{ hostPath: /home/dev/own, containerPath: /own }] }]';

/** A path as a host or a node container sees it: `NODE:/PATH`. */
export type Location = string;
/** The directory of each claim, by the claim's name. */
export type Claims = Map<string, Location>;
export type KeptSet = { name: string; reattach: boolean; claims: Claims; files: Location[] };
/** Claims that share files. Each one's directory lies at `offset` in that of the first. */
export type Group = { layout: Layout; claims: { name: string; offset: string }[]; own?: Location };
export type Outcome = { code: number; stderr: string; json: ReturnType<typeof JSON.parse>; wasSignalled: boolean };

const contentOf = (name: string) => `${name}\n`.repeat(4096);
const POD_RUNS = 'pgrep -fx "sleep 86400"';
let hostsMade = 0;

export class World {
  readonly hosts = {} as Record<Machine, Host>;
  /** The version that an install asks for, which must not undo an upgrade. */
  version = OLD;
  private readonly user;
  private readonly firstNode;
  private readonly lastNode;

  constructor(
    private readonly lab: Lab,
    private readonly setup: Setup,
  ) {
    const isKind = setup.type === 'kind';
    this.user = isKind ? { user: 'dev' } : { user: 'root', kubeconfig: '/etc/rancher/k3s/k3s.yaml' };
    this.firstNode = isKind ? 'pipeops-control-plane' : 'server';
    this.lastNode = setup.hasWorker ? (isKind ? 'pipeops-worker' : 'worker') : this.firstNode;
  }

  async boot() {
    const { type, joins, hasOwnInK3s } = this.setup;
    for (const hostname of joins ? ['server', 'worker'] : ['server'])
      this.hosts[hostname] = await this.lab.host(`host${++hostsMade}`, { hostname, docker: type === 'kind' });
    if (type === 'kind') await this.hosts.server.must(`mkdir own; echo ${quote(KIND_CONFIG)} >kind.yaml`, this.user);
    // Only a directory that was there before the install is spared. Hand-made volumes in `storage` then are too.
    else if (hasOwnInK3s) await this.hosts.server.write(`${K3S}/own/README`, 'Mine.');
  }

  /** Signals from inside the host: from out here, a short step would be over before the signal came. */
  async slipway(on: Machine, line: string, kill?: Kill & { id: string }): Promise<Outcome> {
    const host = this.hosts[on];
    const event = kill && `step ${kill.id}: ${kill.when === 'end' ? '@(changed|unchanged)' : 'started'}*`;
    const script = `shopt -s extglob
      watch() {
        read -r pid
        while IFS= read -r line; do
          printf '%s\\n' "$line"
          [[ $line == $EVENT ]] || continue
          read -rt ${Number(kill?.when) || 0} <> <(:)
          kill -s ${kill?.signal} $pid 2>/dev/null && echo signalled
          exec cat
        done
      }
      { sh -c 'echo $$ >&2; exec "$@"' - ${host.slipwayPath} ${line} --json --verbose 2>&1 >&3 | watch >&2
        exit \${PIPESTATUS[0]}; } 3>&1`;
    const env = { ...this.lab.settings, EVENT: event ?? 'never', K3S_VERSION: undefined };
    if (/^(install|join)/.test(line)) Object.assign(env, { K3S_VERSION: this.version });
    if (line.startsWith('join')) {
      const { join } = await succeed(this.hosts.server, ['cluster-info']);
      Object.assign(env, { K3S_URL: join.server, K3S_TOKEN: join.token });
    }
    const { code, stdout, stderr } = await host.run(['bash', '-c', script], { user: this.user.user, env });
    const json = code !== 137 && stdout.startsWith('{') ? JSON.parse(stdout) : {};
    return { code, stderr, json, wasSignalled: code !== 0 && /^signalled$/m.test(stderr) };
  }

  async dataList(on: Machine) {
    const { code, json, stderr } = await this.slipway(on, 'data list');
    assert(code === 0, `data list failed:\n${stderr}`);
    const locate = ({ claim, where }) => {
      const [path, node = on] = where.split(' on ');
      return [claim.replace('shop/', ''), `${node}:${path}`];
    };
    const kept: KeptSet[] = json.kept.map((set) => ({
      ...set,
      claims: new Map(set.volumes.map(locate)),
      files: (set.files ?? []).map((path) => `${on}:${path}`),
    }));
    return { kept, transactions: (json.transactions ?? []) as { kind: string; command: string }[] };
  }

  private kubectl(args: string, input?: object) {
    const options = { ...this.user, input: JSON.stringify(input ?? '') };
    return this.hosts.server.kubectl(['-n', 'shop', '--request-timeout=20s', ...args.split(' ')], options);
  }

  private onNode(node: string, script: string) {
    return this.hosts[node]?.must(script) ?? this.hosts.server.must(['docker', 'exec', node, 'bash', '-ec', script]);
  }

  /** From each bound claim to its volume, and from there to the node and the path. */
  async claims(): Promise<Claims> {
    const { items } = JSON.parse(await this.kubectl('get pv,pvc -ojson'));
    const bound = items.filter(({ kind, status }) => kind === 'PersistentVolumeClaim' && status.phase === 'Bound');
    const claims: Claims = new Map();
    for (const claim of bound) {
      const spec = items.find(({ metadata }) => metadata.name === claim.spec.volumeName)?.spec;
      const node = spec?.nodeAffinity?.required.nodeSelectorTerms[0].matchExpressions[0].values[0] ?? this.firstNode;
      if (spec) claims.set(claim.metadata.name, `${node}:${(spec.hostPath ?? spec.local).path}`);
    }
    return claims;
  }

  /** Every canary whose bytes are whole, in `directories` or wherever else a host may hold one. */
  async canaries(directories: Location[]): Promise<Location[]> {
    const anywhere = ['/var/lib/slipway', K3S, '/srv', '/home/dev'];
    const roots = [...Object.keys(this.hosts).flatMap((on) => anywhere.map((path) => `${on}:${path}`)), ...directories];
    const found = new Set<Location>();
    for (const node of new Set(roots.map((root) => root.split(':')[0]))) {
      const paths = roots.filter((root) => root.startsWith(`${node}:/`)).map((root) => quote(`${root.split(':')[1]}/`));
      const find = `find ${paths.join(' ')} -name agent -prune -o -name '*.canary' -exec md5sum {} + || true`;
      // A node container may be gone.
      const listing = paths.length > 0 ? await this.onNode(node, find).catch(() => '') : '';
      for (const [, digest, path, name] of listing.matchAll(/^(\w+) +(.*\/(.*))$/gm))
        if (digest === createHash('md5').update(contentOf(name)).digest('hex')) found.add(`${node}:${path}`);
    }
    return [...found];
  }

  async changeFiles(written: Location[], erased: Location[]) {
    const scripts: Record<string, string> = {};
    for (const location of [...written, ...erased]) {
      const [node, path] = location.split(':');
      const command = erased.includes(location) ? 'rm' : `yes ${path.split('/').at(-1)} | head -n 4096 >`;
      scripts[node] = `${scripts[node] ?? ''}${command} ${quote(path)}\n`;
    }
    for (const [node, script] of Object.entries(scripts)) await this.onNode(node, script);
  }

  /** Makes the claims of each layout, with names that end in `batch`, and waits until they are bound. */
  async makeClaims(layouts: Layout[], batch: number): Promise<Group[]> {
    const isKind = this.setup.type === 'kind';
    const items: object[] = [{ apiVersion: 'v1', kind: 'Namespace', metadata: { name: 'shop' } }];
    const add = (kind: string, metadata: object, spec: object) =>
      items.push({ apiVersion: 'v1', kind, metadata, spec });
    const directories: Record<string, string[]> = {};
    const groups = layouts.map((layout): Group => {
      const name = `${layout}-${batch}`;
      const isOwn = layout.startsWith('own');
      const node = layout === 'on-worker' || (isKind && /shared|local/.test(layout)) ? this.lastNode : this.firstNode;
      const claims = [{ name, offset: '' }];
      if (layout === 'provisioned' || layout === 'on-worker') {
        // The scheduler sets this for a claim's first pod. With it, the provisioner needs none.
        add('PersistentVolumeClaim', { name, annotations: { 'volume.kubernetes.io/selected-node': node } }, claimSpec);
        return { layout, claims };
      }
      if (layout === 'shared') claims.push({ name: `twin-${batch}`, offset: '' });
      if (layout === 'nested') claims.push({ name: `inner-${batch}`, offset: '/inner' });
      const own = isKind ? '/own' : layout === 'own' ? '/srv/own' : `${K3S}/own`;
      const directory = `${isOwn ? own : isKind ? '/mnt/by-hand' : `${K3S}/storage`}/${name}`;
      const terms = [{ matchExpressions: [{ key: HOSTNAME, operator: 'In', values: [node] }] }];
      const affinity = { nodeAffinity: { required: { nodeSelectorTerms: terms } } };
      for (const { name, offset } of claims) {
        const path = directory + offset;
        directories[node] = [...(directories[node] ?? []), path];
        const source = layout === 'local' ? { local: { path } } : { hostPath: { path, type: 'DirectoryOrCreate' } };
        const volume = { capacity: { storage: '3Mi' }, accessModes: claimSpec.accessModes, storageClassName: '' };
        const isPinned = layout === 'local' || this.setup.hasWorker;
        add('PersistentVolume', { name }, { ...volume, ...source, ...(isPinned && affinity) });
        add('PersistentVolumeClaim', { name }, { ...claimSpec, storageClassName: '', volumeName: name });
      }
      return { layout, claims, own: isOwn ? `server:${isKind ? '/home/dev' : ''}${directory}` : undefined };
    });
    for (const [node, paths] of Object.entries(directories)) await this.onNode(node, `mkdir -p ${paths.join(' ')}`);
    await this.kubectl('apply --server-side --validate=false -f -', { apiVersion: 'v1', kind: 'List', items });
    const areBound = (bound: Claims) => groups.every(({ claims }) => claims.every(({ name }) => bound.has(name)));
    await waitFor(() => this.claims().then(areBound), { what: 'the new claims to be bound', timeoutMs: 90_000 });
    return groups;
  }

  deleteClaims({ claims }: Group) {
    return this.kubectl(`delete pvc --timeout=60s ${claims.map(({ name }) => name).join(' ')}`);
  }

  /** At boot, the kubelet makes this pod's directory again if it has been moved. */
  async runPod(claim: string) {
    if ((await this.hosts.server.run(POD_RUNS)).code === 0) return;
    await workspace(this.hosts.server, 'shop', this.user).mount(claim, { tolerations: [{ operator: 'Exists' }] });
    await waitFor(() => this.hosts.server.must(POD_RUNS), { what: 'the pod to run' });
  }

  /** Cuts the power. If the cluster starts by itself, this gives its pod the time to start too. */
  async reboot(on: Machine) {
    const host = this.hosts[on];
    await host.reboot();
    if (on === 'worker') return;
    const starts = 'docker ps -q | grep . || systemctl list-jobs | grep k3s || systemctl is-active k3s';
    const hasSettled = async () => {
      if ((await host.run(starts)).code !== 0) return true;
      return !(await this.kubectl('get pods -oname')) || host.must(POD_RUNS);
    };
    // What a killed command left may never come up. A cluster that should is waited for when its claims are read.
    await waitFor(hasSettled, { timeoutMs: 60_000 }).catch(() => {});
  }

  async destroy() {
    for (const host of Object.values(this.hosts)) await host.destroy();
  }
}
