import { sha256 } from '../build/cache.ts';
import { launcherOf } from '../k3d/publish.ts';
import type { Publisher } from '../mirror/publisher.ts';

export const publishMinikube: Publisher = async () => {
  const asset = 'github.com/kubernetes/minikube/releases/download/v1.38.1/minikube-linux-amd64';
  return { [asset]: launcherOf('minikube'), [`${asset}.sha256`]: `${sha256(launcherOf('minikube'))}\n` };
};
