import { createHash, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { hostname } from 'node:os';
import { setTimeout as pause } from 'node:timers/promises';
import type WebSocket from 'ws';
import { Cluster, type Identity } from './cluster.ts';
import type { Config } from './config.ts';
import { dial, send } from './link.ts';

export const version = '1.0.0-dev';
const levels = ['debug', 'info', 'warning', 'error', 'fatal'];

export class Agent {
  state: 'disconnected' | 'connecting' | 'connected' | 'reconnecting' = 'disconnected';
  /** Whether a link to the control plane is open. `state` says "connected" without one, too. */
  connected = false;
  identity: Identity = {};
  private readonly cluster = Cluster.find();

  constructor(private readonly config: Config) {}

  log(level: string, msg: string, fields = {}) {
    if (levels.indexOf(level) < levels.findIndex((name) => name.startsWith(this.config.logLevel))) return;
    console.error(JSON.stringify({ ...fields, level, msg, time: new Date().toISOString().replace(/\.\d+/, '') }));
  }

  private setState(state: Agent['state']) {
    this.log('info', 'Connection state changed', { old_state: this.state, new_state: state });
    this.state = state;
  }

  /** Trouble with the cluster never stops the agent. */
  private async inCluster<T>(work: (cluster: Cluster) => Promise<T>) {
    try {
      return this.cluster && (await work(this.cluster));
    } catch (error) {
      this.log('warning', 'Failed to access agent state', { error: error.message });
    }
  }

  private remember(change: Identity) {
    Object.assign(this.identity, change);
    return this.inCluster((cluster) => cluster.saveIdentity(this.identity));
  }

  async loadIdentity() {
    this.identity = (await this.inCluster((cluster) => cluster.loadIdentity())) ?? {};
    const { POD_UID, POD_NAMESPACE, POD_NAME } = process.env;
    const hash = createHash('sha256').update([hostname(), POD_UID, POD_NAMESPACE, POD_NAME].join()).digest('hex');
    await this.remember({ agent_id: this.config.agentId || this.identity.agent_id || `agent-${hash.slice(0, 16)}` });
    await this.inCluster((cluster) => cluster.saveCredentials());
  }

  private async register(link: WebSocket) {
    const { agent_id, cluster_id: stored } = this.identity;
    const payload = {
      agent_id,
      cluster_id: stored || undefined,
      name: this.config.clusterName,
      hostname: hostname(),
      agent_version: version,
      k8s_version: await this.inCluster((cluster) => cluster.version()),
      k8s_service_token: this.cluster?.token,
      metadata: { registration_mode: stored ? 'resume' : 'fresh' },
    };
    const requestId = randomUUID();
    const cluster_id = await new Promise<string>((resolve, reject) => {
      setTimeout(() => reject(new Error('failed to register agent: registration timed out')), 30_000);
      link.on('message', (data) => {
        const { type, request_id, payload } = JSON.parse(String(data));
        // An error does not end the wait.
        if (type === 'error') this.log('error', 'Error message from control plane', { error: payload.error });
        if (type === 'register_success' && request_id === requestId && payload.cluster_id) resolve(payload.cluster_id);
      });
      send(link, 'register', payload, requestId);
    });
    this.log('info', 'Agent registered successfully via WebSocket', { cluster_id });
    await this.remember({ cluster_id });
    this.log('info', '✓ Cluster registered successfully', { cluster_id });
  }

  private async redial() {
    for (let delay = 500; ; delay = Math.min(delay * 2, 15_000)) {
      await pause(delay);
      try {
        return await dial(this.config);
      } catch (error) {
        this.log('warning', 'Reconnection failed', { error: error.message });
        if (/status 40[13]/.test(error.message)) await this.remember({ cluster_id: '' });
      }
    }
  }

  private async serve(link: WebSocket, onRegistered = () => {}) {
    const closed = once(link, 'close').catch(() => {});
    this.connected = true;
    await this.register(link);
    this.setState('connected');
    onRegistered();
    const beat = () => send(link, 'heartbeat', { ...this.identity, status: 'healthy' });
    const heart = setInterval(beat, 30_000);
    beat();
    await closed;
    clearInterval(heart);
    this.connected = false;
    this.setState('reconnecting');
  }

  async run() {
    const started = () => this.log('info', 'PipeOps agent started successfully');
    const link = await dial(this.config).catch((error) =>
      this.log('warning', 'Failed to create control plane client', { error: error.message }),
    );
    this.setState('connecting');
    if (!link) {
      // The trap: it never dials again, yet calls itself connected and is Ready.
      this.log('warning', 'Skipping registration - running in standalone mode');
      this.setState('connected');
      return started();
    }
    await this.serve(link, started);
    for (;;) await this.serve(await this.redial());
  }
}
