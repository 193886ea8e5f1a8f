/** The default version of everything that Slipway installs. */
export const PINNED = {
  k3s: 'v1.36.5+k3s1',
  /** From 1.35 the kubelet refuses cgroup v1. */
  k3sOnCgroupV1: 'v1.34.3+k3s1',
  kind: 'v0.32.0',
  /** The default node image of the pinned kind release. */
  kindNodeImage: 'kindest/node:v1.36.1@sha256:3489c7674813ba5d8b1a9977baea8a6e553784dab7b84759d1014dbd78f7ebd5',
  /** The Kubernetes 1.34 image of the pinned kind release. */
  kindNodeImageOnCgroupV1: 'kindest/node:v1.34.8',
  k3d: 'v5.9.0',
  minikube: 'v1.38.1',
  /** The default Kubernetes version of the pinned minikube release. */
  minikubeKubernetes: 'v1.35.1',
  helm: 'v4.2.4',
  /** kubectl must be within one minor version of every pinned Kubernetes version. */
  kubectl: 'v1.35.0',
  /** The PipeOps agent's chart. */
  agent: 'v0.0.238',
  /** This image is among k3s's air-gap images, so an offline node already has it. */
  busyboxImage: 'docker.io/rancher/mirrored-library-busybox:1.37.0',
  crane: 'v0.22.1',
  restic: 'v0.18.1',
} as const;

/** After you change a version, run scripts/check-charts. */
export const PINNED_CHARTS = {
  'kube-prometheus-stack': '88.5.3',
  loki: '18.11.0',
  alloy: '1.11.1',
  'metrics-server': '3.13.1',
  vpa: '5.0.0',
  traefik: '41.3.0',
  'cert-manager': 'v1.21.1',
} as const;

/** The versions of the apps and of their prerequisites. */
export const PINNED_APPS = {
  kubenest: '2.4.1',
  jumpstarter: 'v0.9.0',
  kleym: 'v0.12.0',
  argoCd: 'v3.5.1',
  /** The last version that has InferenceObjective, which kleym used before v0.10.0. */
  inferenceExtension: 'v1.5.0',
  spire: '0.30.1',
  /** SPIRE's upgrade notes pair each minor version of the SPIRE chart with a minor version of this CRD chart. */
  spireCrds: '0.6.0',
} as const;

/** Returns 34 for v1.34.3, and NaN for a channel such as `stable`. */
export function minorOf(version: string): number {
  return Number.parseInt(version.split('.')[1] ?? '', 10);
}

/** Whether a full version matches the requested version, which may be a prefix such as v1.34 or v1.34.3. */
export function isVersionOf(full: string, asked: string): boolean {
  return full === asked || full.startsWith(`${asked}.`) || full.startsWith(`${asked}+`);
}
