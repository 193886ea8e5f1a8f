import type { Activity } from '../../../engine/step.ts';
import { thisArch } from '../../../host/platform.ts';
import type { Settings } from '../../../settings/table.ts';
import { AGENT } from '../manifests.ts';
import { releaseOf } from './release.ts';

const RELEASES = 'https://github.com/PipeOpsHQ/pipeops-k8-agent/releases';

export async function fetchBinary(settings: Settings, activity: Activity, refresh?: boolean): Promise<string> {
  const { download, publishedChecksum } = await import('../../../download/download.ts');
  const agentRelease = releaseOf(settings);
  const folder = `${RELEASES}/${agentRelease === 'latest' ? 'latest/download' : `download/${agentRelease}`}`;
  const artifact = {
    name: `the PipeOps agent ${agentRelease}`,
    url: `${folder}/${AGENT}-linux-${thisArch()}`,
    checksum: { url: `${folder}/checksums.txt` },
  };
  if (!refresh) return download(artifact, settings, activity);
  const sha256 = await publishedChecksum(artifact, settings, activity.signal);
  return download({ ...artifact, checksum: { sha256 } }, settings, activity);
}
