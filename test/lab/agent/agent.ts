import { createHash, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { hostname } from 'node:os';
import { setTimeout as pause } from 'node:timers/promises';
import type WebSocket from 'ws';
import { Cluster, type Identity } from './cluster.ts';
import type { Config } from './config.ts';
import { dial, send } from './link.ts';

export const version = '1.0.0-dev';
const inMonitoring = (service: string, port: number) =>
  `http://${service}.pipeops-monitoring.svc.cluster.local:${port}`;
const MONITORING_ADDRESSES = {
  prometheus_url: inMonitoring('kube-prometheus-stack-prometheus', 9090),
  loki_url: inMonitoring('loki', 3100),
  grafana_url: inMonitoring('kube-prometheus-stack-grafana', 3000),
};
const levels = ['debug', 'info', 'warning', 'error', 'fatal'];

export class Agent {
  /** Once the state is "connected" it never changes, even if the connection is lost or was never established. */
  state: 'disconnected' | 'connecting' | 'connected' = 'disconnected';
  /** It is set by a registration, and never read from the stored identity in standalone mode. */
  clusterId = '';
  lastHeartbeat = 0;
  readonly cluster = Cluster.find();
  private identity: Identity = {};
  private link?: WebSocket;
  private monitoring = {};

  constructor(private readonly config: Config) {}

  get connected() {
    return this.link !== undefined && this.link.readyState === this.link.OPEN;
  }

  log(level: string, msg: string, fields = {}) {
    if (levels.indexOf(level) < levels.findIndex((name) => name.startsWith(this.config.logLevel))) return;
    console.error(JSON.stringify({ ...fields, level, msg, time: new Date().toISOString().replace(/\.\d+/, '') }));
  }

  private setState(state: Agent['state']) {
    this.log('info', 'Connection state changed', { old_state: this.state, new_state: state });
    this.state = state;
  }

  /** An error from the cluster never stops the agent. */
  private async inCluster<T>(work: (cluster: Cluster) => Promise<T>) {
    try {
      return this.cluster && (await work(this.cluster));
    } catch (error) {
      this.log('warning', 'Failed to access agent state', { error: error.message });
    }
  }

  private remember(change: Identity) {
    Object.assign(this.identity, change);
    return this.inCluster((cluster) => cluster.saveIdentity(change));
  }

  async loadIdentity() {
    this.identity = (await this.inCluster((cluster) => cluster.loadIdentity())) ?? {};
    const { POD_UID, POD_NAMESPACE, POD_NAME } = process.env;
    const hash = createHash('sha256').update([hostname(), POD_UID, POD_NAMESPACE, POD_NAME].join()).digest('hex');
    await this.remember({ agent_id: this.config.agentId || this.identity.agent_id || `agent-${hash.slice(0, 16)}` });
    await this.inCluster((cluster) => cluster.saveCredentials());
  }

  private async eraseClusterId() {
    this.clusterId = '';
    await this.remember({ cluster_id: '' });
  }

  private async open(gateway?: string) {
    const link = await dial(this.config, gateway);
    link.on('message', (data) => {
      const { type, payload } = JSON.parse(String(data));
      if (type !== 'error') return;
      // An error does not end the wait for a registration.
      this.log('error', 'Error message from control plane', { error: payload.error });
      if (/not registered|cluster not found/i.test(payload.error)) void this.eraseClusterId();
    });
    this.link = link;
    return link;
  }

  /** Registers with the API, and then connects to the gateway that the response names. */
  private async register(link: WebSocket) {
    const { agent_id, cluster_id: stored = '' } = this.identity;
    this.clusterId = stored;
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
    const { cluster_id, gateway_ws_url } = await new Promise<Identity>((resolve, reject) => {
      setTimeout(() => reject(new Error('registration timed out')), 30_000);
      link.on('message', (data) => {
        const { type, request_id, payload } = JSON.parse(String(data));
        if (type === 'register_success' && request_id === requestId) resolve(payload);
      });
      send(link, 'register', payload, requestId);
    });
    link.close();
    const gateway = `${gateway_ws_url}?cluster_uuid=${cluster_id}`;
    await this.open(gateway).catch((error) => {
      throw new Error(`failed to connect to gateway: ${error.message}`);
    });
    if (stored && stored !== cluster_id) {
      const ids = { old_cluster_id: stored, new_cluster_id: cluster_id };
      this.log('warning', 'Control plane returned a different cluster_id - updating state', ids);
    }
    this.clusterId = cluster_id;
    await this.remember({ cluster_id, gateway_ws_url });
    this.log('info', '✓ Cluster registered successfully', { cluster_id });
    return gateway;
  }

  /** After a 401 or a 403, it never reconnects. */
  private async stayOn(gateway: string) {
    for (let delay = 500; ; delay = Math.min(delay * 2, 15_000)) {
      if (this.connected) await once(this.link, 'close').catch(() => {});
      this.log('info', 'Attempting to reconnect to WebSocket');
      await pause(delay);
      try {
        await this.open(gateway);
        this.log('info', '✓ Reconnected successfully to WebSocket');
        delay = 250;
      } catch ({ message: error }) {
        if (/status 40[13]/.test(error)) {
          this.log('error', 'Non-retryable auth error during reconnect, triggering re-registration', { error });
          return this.eraseClusterId();
        }
        this.log('warning', 'Reconnection failed, will retry with backoff', { error });
      }
    }
  }

  /** If there never was a connection, a heartbeat counts as a success. */
  private beat() {
    if (this.link && !this.connected) return;
    this.lastHeartbeat = Date.now();
    const { agent_id } = this.identity;
    if (this.link) send(this.link, 'heartbeat', { agent_id, cluster_id: this.clusterId, ...this.monitoring });
  }

  /** The addresses are reported from the start, even if the installation fails. */
  private async autoInstall() {
    if (process.env.PIPEOPS_AUTO_INSTALL_COMPONENTS !== 'true' || !this.cluster) return;
    this.monitoring = MONITORING_ADDRESSES;
    await this.cluster.openMonitoring().catch(({ message: error }) => {
      this.log('warning', 'Monitoring stack setup failed; will retry (self-heal)', { error });
    });
  }

  /** The agent connects before it starts its HTTP server, and does not retry if that first attempt fails. */
  async run(listen: () => void) {
    const link = await this.open().catch((error) =>
      this.log('warning', 'Failed to create control plane client', {
        error: `failed to connect via WebSocket: ${error.message}`,
      }),
    );
    listen();
    if (link) {
      this.setState('connecting');
      const gateway = await this.register(link).catch((error) => {
        throw new Error(`failed to register agent with control plane: failed to register agent: ${error.message}`);
      });
      void this.stayOn(gateway);
    } else this.log('info', 'Skipping registration - running in standalone mode');
    this.setState('connected');
    void this.autoInstall();
    this.beat();
    setInterval(() => this.beat(), 30_000);
    this.log('info', 'PipeOps agent started successfully');
  }
}
