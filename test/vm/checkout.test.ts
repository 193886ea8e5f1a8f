// This checkout on what most readers have: cgroup v2, no micromamba, and a kernel that has loaded nothing yet.
import { expect, test } from 'vitest';
import { podWithClaim, useLab, waitFor } from '../lab/index.ts';
import { bun, labSource, repoRoot } from '../lab/paths.ts';
import type { Vm } from '../lab/vm/index.ts';
import { startVmForLab } from '../lab/vm/nested.ts';

let vm: Vm;
useLab(async (lab) => {
  vm = await startVmForLab(lab, 'reader');
});

test('an installed binary and a directory that was moved to another disk survive a power cut', async () => {
  await vm.must('mkdir /dev/shm/volume; seq 100000 >/dev/shm/volume/rows');
  const digest = await vm.must('sha256sum </dev/shm/volume/rows');
  const script = `import { placeProgram, writeAtomically } from './src/host/files.ts';
    import { moveDirectory } from './src/host/move.ts';
    await moveDirectory('/dev/shm/volume', '/srv/kept', new AbortController().signal);
    await placeProgram('/srv/kept/rows', '/usr/local/bin/program');
    await writeAtomically('/srv/receipt', 'both are done');`;
  await vm.must([bun, '--eval', script], { cwd: repoRoot });
  await vm.stop();
  await vm.start();
  expect(await vm.must('sha256sum </srv/kept/rows; sha256sum </usr/local/bin/program')).toBe(digest + digest);
});

test('the lab boots a host that runs a pod, and leaves no cgroup behind', async () => {
  const cli = (args: string[], input = '') => vm.must([bun, `${labSource}/cli.ts`, ...args], { input });
  const kubectl = (args: string, input = '') =>
    cli(['exec', 'inner', 'node', 'k3s', 'kubectl', ...args.split(' ')], input);
  const cgroups = () =>
    vm.must('find /sys/fs/cgroup -path "*/slipway-lab.inner.*" -name "pod*" -o -name "slipway-lab.*"');
  expect(await vm.must('stat -fc %T /sys/fs/cgroup; command -v micromamba || true')).toBe('cgroup2fs\n');

  await vm.must('modprobe br_netfilter');
  await cli(['up', 'inner']);
  await cli(['cluster', 'inner', 'node']);
  // The cluster's DNS is a Service on the pod's own node, which takes br_netfilter.
  const script = 'until nslookup -type=a kubernetes.default.svc.cluster.local >/data/answer; do sleep 1; done';
  // An emulated API server can take longer over its schema than kubectl waits.
  await waitFor(() => kubectl('apply --validate=false -f -', podWithClaim('hello', { script })));
  await waitFor(() => kubectl('wait --for=condition=Ready pod/hello --timeout=5m'), { timeoutMs: 900_000 });
  expect(await waitFor(() => kubectl('exec hello -- cat /data/answer'))).toContain('10.43.0.1\n');
  expect(await cgroups()).toContain('/kubepods/');

  await cli(['down', 'inner']);
  expect(await cgroups()).toBe('');
});
