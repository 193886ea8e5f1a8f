import { explained, pollUntil, withDeadline } from '../engine/async.ts';
import { SlipwayError } from '../engine/errors.ts';
import { type Activity, rawOutput } from '../engine/plan.ts';
import type { ExecOptions } from '../host/exec.ts';
import { nodeState } from './blockers.ts';
import type { Node } from './objects.ts';

/** This annotation marks a node that Slipway cordoned, so that the next run does not uncordon someone else's node. */
export const CORDONED = 'slipway/cordoned';
const DRAIN_WITHIN_MS = 300_000;
const DELETE_WITHIN_MS = 300_000;

/** Drains and deletes nodes with the real kubectl, on this machine or over SSH. */
export class NodeControl {
  constructor(
    readonly kubectl: (args: string[], options: Pick<ExecOptions, 'signal' | 'input' | 'onLine'>) => Promise<string>,
    private readonly drainErrorCode: string,
  ) {}

  async list<T>(resource: string, flags: string[], signal: AbortSignal): Promise<T[]> {
    const text = await this.kubectl(['get', resource, '--output=json', '--request-timeout=60s', ...flags], { signal });
    return (JSON.parse(text) as { items: T[] }).items;
  }

  async nodes(signal: AbortSignal, name?: string): Promise<Map<string, Node>> {
    const items = await this.list<Node>('nodes', name ? [`--field-selector=metadata.name=${name}`] : [], signal);
    return new Map(items.map((node) => [node.metadata.name, node]));
  }

  /** A PodDisruptionBudget or a pod without a controller blocks the drain, unless `flags` for kubectl override that. */
  async drain(
    { metadata: { name }, spec }: Node,
    { signal, progress }: Activity,
    timeoutMs = DRAIN_WITHIN_MS,
    flags: string[] = [],
  ): Promise<void> {
    progress('Draining');
    if (!spec?.unschedulable)
      await this.kubectl(['annotate', '--overwrite', 'node', name, `${CORDONED}=true`], { signal });
    const args = ['drain', name, '--ignore-daemonsets', '--delete-emptydir-data', `--timeout=${timeoutMs}ms`, ...flags];
    const onLine = (line: string): void => {
      // This wait can last until the deadline, so its cause is shown.
      if (line.includes('disruption budget')) progress('A PodDisruptionBudget is blocking an eviction');
      rawOutput({ progress })(line);
    };
    await this.kubectl(args, { signal, onLine }).catch(async (error) => {
      signal.throwIfAborted();
      await this.uncordon(name, signal);
      throw new SlipwayError(this.drainErrorCode, `${name} could not be drained, and stays in service.`, {
        evidence: error instanceof SlipwayError ? error.evidence : undefined,
        fix: 'Move or delete the pods that are listed above, or allow more time with --timeout.',
      });
    });
  }

  /**
   * The k3s finalizer blocks a server's Node until its etcd member is removed. The API may fail while etcd elects a
   * leader.
   */
  deleteNode(name: string, activity: Activity, ms = DELETE_WITHIN_MS): Promise<void> {
    const message = `The Node ${name} was not deleted within ${ms / 1000} s.`;
    return withDeadline(activity, { ms, message }, async ({ signal, progress }) => {
      await this.kubectl(['delete', 'node', name, '--ignore-not-found', '--wait=false'], { signal });
      progress('Waiting for the Node to be deleted');
      let last: Node | undefined;
      const isGone = async (): Promise<boolean> => {
        const nodes = await this.nodes(signal, name).catch(() => undefined);
        last = nodes?.get(name) ?? last;
        return nodes?.has(name) === false;
      };
      await explained(pollUntil(isGone, signal, 1_000), signal, () => nodeState(last));
    });
  }

  /** Uncordons the node only if Slipway cordoned it. */
  async uncordon(name: string, signal: AbortSignal): Promise<void> {
    if (!(await this.nodes(signal, name)).get(name)?.metadata.annotations?.[CORDONED]) return;
    const patch = { metadata: { annotations: { [CORDONED]: null } }, spec: { unschedulable: null } };
    await this.kubectl(['patch', 'node', name, '--type=merge', `--patch=${JSON.stringify(patch)}`], { signal });
  }
}
