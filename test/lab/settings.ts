import { kindVersion } from './build/go-programs.ts';
import { versions } from './build/tools.ts';

export const nodeImage = `registry.lab.test/kindest/node:v${versions.kubernetes}`;

/** The settings that point the product at the lab. Users have the same settings. */
export const settings = {
  SLIPWAY_MIRROR: 'https://mirror.lab.test',
  SLIPWAY_REGISTRY_MIRROR: 'https://registry.lab.test',
  SLIPWAY_CA_FILE: '/opt/lab/ca.crt',
  SLIPWAY_RELEASE_URL: 'http://releases.lab.test',
  SLIPWAY_NODE_IMAGE: nodeImage,
  PIPEOPS_API_URL: 'https://api.lab.test',
  PIPEOPS_TOKEN: 'lab-token-that-pipeops-accepts',
  KIND_VERSION: kindVersion,
  HELM_VERSION: `v${versions.helm}`,
  KUBECTL_VERSION: `v${versions.kubernetes}`,
  CRANE_VERSION: `v${versions.crane}`,
  K3S_VERSION: `v${versions.kubernetes}+k3s1`,
  // Off, to keep an install quick. Tests of these turn them on, or unset them.
  INSTALL_MONITORING: 'false',
  SLIPWAY_INGRESS: 'false',
  SLIPWAY_METRICS_SERVER: 'false',
  SLIPWAY_VPA: 'false',
  SLIPWAY_CERT_MANAGER: 'false',
};
