/** Every version that Slipway installs unless told otherwise. */
export const PINNED = {
  k3s: 'v1.36.5+k3s1',
  /** From 1.35 the kubelet refuses cgroup v1. */
  k3sOnCgroupV1: 'v1.34.3+k3s1',
} as const;
