import type { Kube } from './client.ts';

export const USE_ADMIN = 'Choose a context with cluster-admin rights, with --context or --kubeconfig.';

export interface Right {
  verb: string;
  resource: string;
  group?: string;
  namespace?: string;
}

/** Whether this connection's user has a right. */
export async function isAllowed(kube: Kube, resourceAttributes: Right): Promise<boolean> {
  const { status } = await kube.request<{ status: { allowed: boolean } }>({
    method: 'POST',
    path: '/apis/authorization.k8s.io/v1/selfsubjectaccessreviews',
    body: { apiVersion: 'authorization.k8s.io/v1', kind: 'SelfSubjectAccessReview', spec: { resourceAttributes } },
  });
  return status.allowed;
}
