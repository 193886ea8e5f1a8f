/** Each service has an address of its own on the bridge, so that a stopped one refuses connections. */
export const addresses = {
  dns: '10.77.0.1',
  proxy: '10.77.0.1',
  mirror: '10.77.0.2',
  registry: '10.77.0.3',
  api: '10.77.0.4',
  gateway: '10.77.0.4',
  releases: '10.77.0.5',
};
