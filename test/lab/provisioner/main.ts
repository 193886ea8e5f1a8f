// provisioner --kubeconfig FILE --node NAME --path DIR [--minikube]
import { parseArgs } from 'node:util';
import { connect } from './kube.ts';
import { localPath, minikubeHostPath, runProvisioner } from './provisioner.ts';

const text = { type: 'string' };
const { values } = parseArgs({ options: { kubeconfig: text, node: text, path: text, minikube: { type: 'boolean' } } });
const kind = values.minikube ? minikubeHostPath(values.path) : localPath(values.node, () => values.path);
runProvisioner(connect(values.kubeconfig), kind);
