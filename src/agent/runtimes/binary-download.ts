import { valid } from 'semver';
import { AGENT_TAGS, isVendorsAgent } from '../../download/registry.ts';
import { SlipwayError } from '../../engine/errors.ts';
import type { Activity } from '../../engine/step.ts';
import { thisArch } from '../../host/platform.ts';
import type { Settings } from '../../settings/table.ts';
import { AGENT } from '../manifests.ts';

const RELEASES = 'https://github.com/PipeOpsHQ/pipeops-k8-agent/releases';
const LAST_WITH_BINARIES = 'v0.0.55';

/** The release that the binary comes from, if not from the image. The newest release has none, so `latest` is no choice. */
function chosenRelease({ agentRelease }: Settings): string | undefined {
  return agentRelease === 'latest' ? undefined : agentRelease;
}

/** Whether `upgrade --version` means a release. No tag of the vendor's is a version, but those of your own image may be. */
export function namesRelease(version: string, settings: Settings): boolean {
  return !!valid(version.toLowerCase()) && (isVendorsAgent(settings.agentImage) || !!chosenRelease(settings));
}

/** The agent's binary in the cache. The one in the image is statically linked, so it runs on any Linux. */
export async function fetchBinary(settings: Settings, activity: Activity, refresh: boolean): Promise<string> {
  const release = chosenRelease(settings);
  if (release) return fromRelease(release, settings, activity);
  const { fileFromImage } = await import('../../download/crane.ts');
  return fileFromImage({ image: settings.agentImage, path: `/usr/local/bin/${AGENT}`, refresh }, settings, activity);
}

/** Any release is tried, since a mirror may hold binaries that the vendor did not publish. */
async function fromRelease(release: string, settings: Settings, activity: Activity): Promise<string> {
  const { download } = await import('../../download/download.ts');
  const assets = `${RELEASES}/download/${release}`;
  const artifact = {
    name: `the PipeOps agent ${release}`,
    url: `${assets}/${AGENT}-linux-${thisArch()}`,
    checksum: { url: `${assets}/checksums.txt` },
  };
  return download(artifact, settings, activity).catch((error) => {
    if (!(error instanceof SlipwayError) || error.code !== 'download-not-found') throw error;
    throw new SlipwayError(error.code, `There is no binary of the PipeOps agent's release ${release} to download.`, {
      evidence: error.evidence,
      fix: `Releases after ${LAST_WITH_BINARIES} have none. Take it from the image: leave the release out and give --unset agent-release, or give \`upgrade --version\` a tag (${AGENT_TAGS}).`,
    });
  });
}
