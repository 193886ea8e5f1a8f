import { kubernetesDirectory, versions } from '../build/tools.ts';
import { archiveOf, buildImage, type Image } from '../images/build.ts';
import { pause } from '../images/list.ts';

// kubeadm passes two flags of etcd 3.6, and Debian has 3.5. A lab's data need not survive a power cut.
const etcd = `#!/bin/sh
for arg; do shift; case $arg in --feature-gates=* | --watch-progress*) ;; *) set -- "$@" "$arg" ;; esac; done
exec /usr/bin/etcd --unsafe-no-fsync "$@"
`;

// This CoreDNS is older than the cache's "disable" option, which kubeadm uses.
const coredns = `#!/bin/sh
grep -v '^ *disable ' "$2" >/dev/shm/Corefile
exec /usr/bin/coredns -conf /dev/shm/Corefile
`;

/** Archives of the images that kubeadm starts, under the names that it asks for. */
export async function systemArchives() {
  const images: Record<string, Image> = {
    'pause:3.10.1': await pause(),
    'etcd:3.6.5-0': await buildImage({
      name: 'etcd',
      programs: ['/usr/bin/etcd'],
      files: { '/usr/local/bin/etcd': etcd },
    }),
    'coredns/coredns:v1.12.1': await buildImage({
      name: 'coredns',
      programs: ['/opt/lab/bin/coredns'],
      files: { '/coredns': coredns },
      entrypoint: ['/coredns'],
    }),
  };
  for (const name of ['kube-apiserver', 'kube-controller-manager', 'kube-scheduler']) {
    images[`${name}:v${versions.kubernetes}`] = await buildImage({
      name,
      programs: [`${kubernetesDirectory()}/${name}`],
    });
  }
  images[`kube-proxy:v${versions.kubernetes}`] = await buildImage({
    name: 'kube-proxy',
    programs: [`${kubernetesDirectory()}/kube-proxy`, '/usr/sbin/xtables-nft-multi'],
    paths: ['/usr/lib/x86_64-linux-gnu/xtables', '/usr/lib/x86_64-linux-gnu/libm.so.6', '/etc/protocols'],
    files: {
      '/usr/local/bin/kube-proxy': '#!/bin/sh\nexec /usr/bin/kube-proxy "$@"\n',
      ...Object.fromEntries(
        ['iptables', 'ip6tables']
          .flatMap((family) => [family, `${family}-save`, `${family}-restore`])
          .map((name) => [`/usr/sbin/${name}`, `#!/bin/sh\nexec xtables-nft-multi ${name} "$@"\n`]),
      ),
    },
  });
  return Promise.all(Object.entries(images).map(([name, image]) => archiveOf(`registry.k8s.io/${name}`, image)));
}
