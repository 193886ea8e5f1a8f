/** The TCP ports that k3s listens on. */
export const WORKER_PORTS = [6444, 10010, 10248, 10249, 10250, 10256];
export const SERVER_PORTS = [6443, ...WORKER_PORTS, 10257, 10258, 10259];
export const ETCD_PORTS = [2379, 2380];
/** Taken through NAT rules, so a program that listens there sees no error. */
export const INGRESS_PORTS = [80, 443];
/** Where Traefik listens in a cluster with no load balancer, and where the search for the host's ports begins. */
export const INGRESS_NODE_PORTS = { http: 30080, https: 30443 } as const;
export const VXLAN_PORT = 8472;
export const WIREGUARD_PORT = 51820;
