import { withTimeout } from '../engine/async.ts';
import { codeOf, SlipwayError } from '../engine/errors.ts';
import type { Activity } from '../engine/plan.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { type Artifact, download, retried } from './download.ts';
import { type HttpResponse, httpRequest, mirrored, type NetworkSettings } from './http.ts';
import { isVersionOf, PINNED } from './versions.ts';

const CHANNELS = 'https://update.k3s.io/v1-release/channels';
const ANSWER_WITHIN_MS = 10_000;
const FULL_VERSION = /^v\d+\.\d+\.\d+(-rc\d+)?\+k3s\d+$/;

const releaseUrl = (version: string): string =>
  `https://github.com/k3s-io/k3s/releases/download/${encodeURIComponent(version)}`;

/** The URL of a text file that names the release's system images, one on each line. */
export const k3sImageList = (version: string): string => `${releaseUrl(version)}/k3s-images.txt`;

export function k3sArtifacts(
  version: string,
  arch: HostFacts['arch'],
): Record<'binary' | 'script' | 'images', Artifact> {
  const tag = encodeURIComponent(version);
  const release = releaseUrl(version);
  const script = `https://raw.githubusercontent.com/k3s-io/k3s/${tag}/install.sh`;
  const checksum = { url: `${release}/sha256sum-${arch}.txt` };
  return {
    binary: { name: `k3s ${version}`, url: `${release}/${arch === 'amd64' ? 'k3s' : `k3s-${arch}`}`, checksum },
    script: { name: `k3s ${version} install script`, url: script, checksum: { url: `${script}.sha256sum` } },
    images: { name: `k3s ${version} images`, url: `${release}/k3s-airgap-images-${arch}.tar.zst`, checksum },
  };
}

/** Some k3s releases from late 2025 list the checksums of their images in a separate file. */
export function downloadImages(images: Artifact, settings: NetworkSettings, activity: Activity): Promise<string> {
  return download(images, settings, activity).catch((error) => {
    if (codeOf(error) !== 'checksum-missing') throw error;
    const checksum = { url: images.url.replace(/\.tar\.zst$/, '.sha256sum') };
    return download({ ...images, checksum }, settings, activity).catch((second) =>
      Promise.reject(codeOf(second) === 'download-not-found' ? error : second),
    );
  });
}

/**
 * Resolves a version or channel to a full version such as v1.34.3+k3s1. A minor version means its newest release. If
 * the channel server cannot resolve it, the `installed` version or else the pinned version is used, if it has that
 * minor version.
 */
export async function resolveK3sVersion(
  requested: string,
  settings: NetworkSettings,
  signal?: AbortSignal,
  installed?: string,
): Promise<string> {
  const isHere = !!installed && isVersionOf(installed, requested);
  const exact = [requested, `${requested}+k3s1`].find((version) => FULL_VERSION.test(version));
  if (exact || installed === requested) return isHere ? installed : String(exact);
  const known = isHere ? installed : [PINNED.k3s, PINNED.k3sOnCgroupV1].find((pin) => isVersionOf(pin, requested));
  const url = mirrored(`${CHANNELS}/${requested}`, settings);
  const ask = (within = signal): Promise<HttpResponse> => httpRequest(url, { follow: false }, settings, within);
  const answer = await (known
    ? ask(withTimeout(ANSWER_WITHIN_MS, signal)).catch(() => void signal?.throwIfAborted())
    : retried(() => ask(), settings, signal));
  const location = answer?.headers.location;
  const version = String(location).split('/').at(-1)?.replace(/%2b/i, '+') ?? '';
  const isAnswer = FULL_VERSION.test(version) && (!requested.startsWith('v') || isVersionOf(version, requested));
  // A mirror's copy of the channel may be older than the installed or pinned version.
  if (known) return isAnswer && version.localeCompare(known, 'en', { numeric: true }) > 0 ? version : known;
  if (isAnswer) return version;
  throw new SlipwayError('k3s-channel-failed', `The k3s channel service returned no version for ${requested}.`, {
    evidence: `${url} returned HTTP ${answer?.status}${location ? `, pointing to ${location}` : ''}`,
    fix: `Pass a full version, such as --kubernetes-version ${PINNED.k3s}, or omit the flag.`,
  });
}
