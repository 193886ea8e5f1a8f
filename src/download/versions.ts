/** Every version that Slipway installs unless told otherwise. */
export const PINNED = {
  k3s: 'v1.36.5+k3s1',
  /** From 1.35 the kubelet refuses cgroup v1. */
  k3sOnCgroupV1: 'v1.34.3+k3s1',
  kind: 'v0.32.0',
  /** The default of that kind release. */
  kindNodeImage: 'kindest/node:v1.36.1@sha256:3489c7674813ba5d8b1a9977baea8a6e553784dab7b84759d1014dbd78f7ebd5',
  /** The 1.34 image of that kind release. */
  kindNodeImageOnCgroupV1: 'kindest/node:v1.34.8',
  k3d: 'v5.9.0',
  minikube: 'v1.38.1',
  /** The default of that minikube release. */
  minikubeKubernetes: 'v1.35.1',
  helm: 'v4.2.4',
  /** Within one minor of every pinned cluster. */
  kubectl: 'v1.35.0',
  /** The PipeOps agent's chart. */
  agent: 'v0.0.238',
  /** The one in k3s's airgap images, so that an offline node has it. */
  busyboxImage: 'docker.io/rancher/mirrored-library-busybox:1.37.0',
  crane: 'v0.22.1',
  restic: 'v0.18.1',
} as const;

/** After changing one, run scripts/check-charts. */
export const PINNED_CHARTS = {
  'kube-prometheus-stack': '88.5.3',
  loki: '18.11.0',
  alloy: '1.11.1',
  'metrics-server': '3.13.1',
  vpa: '5.0.0',
  traefik: '41.3.0',
  'cert-manager': 'v1.21.1',
} as const;

/** The apps, and what they need. */
export const PINNED_APPS = {
  kubenest: '2.4.1',
  jumpstarter: 'v0.9.0',
  kleym: 'v0.12.0',
  argoCd: 'v3.5.1',
  /** The last with InferenceObjective, which kleym used before v0.10.0. */
  inferenceExtension: 'v1.5.0',
  spire: '0.30.1',
  /** SPIRE's upgrade notes pair each minor version of its chart with one of this. */
  spireCrds: '0.6.0',
} as const;

/** The 34 of v1.34.3; NaN for a channel such as `stable`. */
export function minorOf(version: string): number {
  return Number.parseInt(version.split('.')[1] ?? '', 10);
}

/** Whether a full version is the one asked for, which may leave out its end: v1.34, or v1.34.3. */
export function isVersionOf(full: string, asked: string): boolean {
  return full === asked || full.startsWith(`${asked}.`) || full.startsWith(`${asked}+`);
}
