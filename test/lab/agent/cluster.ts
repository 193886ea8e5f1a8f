import { existsSync, readFileSync } from 'node:fs';
import type { IncomingMessage, ServerResponse } from 'node:http';
import { request } from 'node:https';
import { json } from 'node:stream/consumers';

const account = '/var/run/secrets/kubernetes.io/serviceaccount';
const fromAccount = (name: string) =>
  existsSync(`${account}/${name}`) ? readFileSync(`${account}/${name}`, 'utf8') : '';

export type Identity = { agent_id?: string; cluster_id?: string; gateway_ws_url?: string };

/** The agent's state in the cluster, reached with the pod's service account. */
export class Cluster {
  readonly token = fromAccount('token');
  private readonly ca = fromAccount('ca.crt');
  private readonly namespace =
    process.env.PIPEOPS_STATE_NAMESPACE ||
    fromAccount('namespace') ||
    process.env.PIPEOPS_POD_NAMESPACE ||
    'pipeops-system';
  private readonly stateName = process.env.PIPEOPS_STATE_CONFIGMAP_NAME || 'pipeops-agent-state';
  private readonly secretName = process.env.PIPEOPS_STATE_SECRET_NAME || 'pipeops-agent-secrets';

  /** Outside a pod there is no cluster: the real agent builds only an in-cluster client. */
  static find() {
    return process.env.KUBERNETES_SERVICE_HOST && fromAccount('token') ? new Cluster() : undefined;
  }

  private async call(method: string, path: string, body?: object) {
    const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port } = process.env;
    const headers = { authorization: `Bearer ${this.token}`, 'content-type': 'application/json' };
    const response = await new Promise<IncomingMessage>((resolve, reject) =>
      request({ host, port, method, path, headers, ca: this.ca }, resolve)
        .on('error', reject)
        .end(body && JSON.stringify(body)),
    );
    const answer = (await json(response)) as { message?: string; gitVersion?: string; data?: Identity };
    if (method === 'GET' && response.statusCode === 404) return undefined;
    if (Number(response.statusCode) >= 300) throw new Error(answer.message);
    return answer;
  }

  private async save(resource: string, name: string, data: object) {
    const path = `/api/v1/namespaces/${this.namespace}/${resource}`;
    const existing = await this.call('GET', `${path}/${name}`);
    if (existing) return this.call('PUT', `${path}/${name}`, { ...existing, data: { ...existing.data, ...data } });
    return this.call('POST', path, {
      metadata: { name, labels: { 'app.kubernetes.io/managed-by': 'pipeops-agent' } },
      data,
    });
  }

  async version() {
    return (await this.call('GET', '/version'))?.gitVersion;
  }

  async loadIdentity(): Promise<Identity> {
    return (await this.call('GET', `/api/v1/namespaces/${this.namespace}/configmaps/${this.stateName}`))?.data ?? {};
  }

  saveIdentity(identity: Identity) {
    return this.save('configmaps', this.stateName, identity);
  }

  /** Forwards a request to the API server with the caller's credentials. It is cancelled if the caller disconnects. */
  proxy(from: IncomingMessage, to: ServerResponse) {
    const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port } = process.env;
    const { host: _, ...headers } = from.headers;
    const onward = request({ host, port, method: from.method, path: from.url, headers, ca: this.ca }, (answer) =>
      answer.pipe(to.writeHead(Number(answer.statusCode))),
    );
    from.pipe(onward.on('error', () => to.destroy()));
    to.on('close', () => onward.destroy());
  }

  /**
   * Imitates only the first and the most harmful actions of auto-install. It stops at any error but "exists" when it
   * creates the namespace.
   */
  async openMonitoring() {
    const namespace = 'pipeops-monitoring';
    await this.call('POST', '/api/v1/namespaces', { metadata: { name: namespace } }).catch((error) => {
      if (!error.message.includes('already exists')) throw error;
    });
    const service = { name: 'kube-prometheus-stack-prometheus', port: { number: 9090 } };
    await this.call('POST', `/apis/networking.k8s.io/v1/namespaces/${namespace}/ingresses`, {
      metadata: { name: 'prometheus-ingress' },
      spec: { defaultBackend: { service } },
    });
  }

  saveCredentials() {
    return this.save('secrets', this.secretName, {
      cluster_token: btoa(this.token),
      cluster_cert_data: btoa(btoa(this.ca)),
    });
  }
}
