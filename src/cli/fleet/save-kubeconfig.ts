import { serverUrl } from '../../distros/k3s/join/join-line.ts';
import { ADMIN_KUBECONFIG } from '../../distros/k3s/layout.ts';
import { SlipwayError } from '../../engine/errors.ts';
import { doneIf, type Step } from '../../engine/step.ts';
import type { Applying } from '../../fleet/applying.ts';
import { readText, writeAtomically } from '../../host/files.ts';

/** A private file for this cluster alone. One that holds anything else is not written over. */
export function saveKubeconfigStep({ plan, survey }: Applying, path: string): Step {
  const { host, settings } = plan.primary;
  const fetchIt = async (signal: AbortSignal): Promise<string> => {
    const text = await survey.remoteOf(host).ssh.run(['cat', ADMIN_KUBECONFIG], { asRoot: true, signal });
    return text.replace('https://127.0.0.1:6443', serverUrl(String(settings.publicAddress ?? settings.nodeIp)));
  };
  const authorities = (text: string): string => String(text.match(/certificate-authority-data"?: *\S+/g));
  return {
    id: 'fleet.kubeconfig',
    title: `Write the kubeconfig to ${path}`,
    async inspect({ signal }) {
      const there = await readText(path);
      if (!there) return 'needed';
      const wanted = await fetchIt(signal);
      if (authorities(there) === authorities(wanted)) return doneIf(there === wanted);
      throw new SlipwayError('fleet-kubeconfig-taken', `${path} holds something else, and was left alone.`, {
        fix: 'Give --save-kubeconfig another path, or remove that file.',
      });
    },
    apply: async ({ signal }) => writeAtomically(path, await fetchIt(signal)),
  };
}
