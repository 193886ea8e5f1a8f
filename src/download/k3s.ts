import { SlipwayError } from '../engine/errors.ts';
import type { HostFacts } from '../host/facts/types.ts';
import { type Artifact, retried } from './download.ts';
import { type HttpResponse, httpRequest, mirrored, type NetworkSettings } from './http.ts';
import { PINNED } from './versions.ts';

const CHANNELS = 'https://update.k3s.io/v1-release/channels';
const FULL_VERSION = /^v\d+\.\d+\.\d+(-rc\d+)?\+k3s\d+$/;

export function k3sArtifacts(
  version: string,
  arch: HostFacts['arch'],
): Record<'binary' | 'script' | 'images', Artifact> {
  const tag = encodeURIComponent(version);
  const release = `https://github.com/k3s-io/k3s/releases/download/${tag}`;
  const script = `https://raw.githubusercontent.com/k3s-io/k3s/${tag}/install.sh`;
  const checksum = { url: `${release}/sha256sum-${arch}.txt` };
  return {
    binary: { name: `k3s ${version}`, url: `${release}/${arch === 'amd64' ? 'k3s' : `k3s-${arch}`}`, checksum },
    script: { name: `k3s ${version} install script`, url: script, checksum: { url: `${script}.sha256sum` } },
    images: { name: `k3s ${version} images`, url: `${release}/k3s-airgap-images-${arch}.tar.zst`, checksum },
  };
}

/** A full version such as v1.34.3+k3s1. Only `stable`, `latest` and a minor that is not pinned use the network. */
export async function resolveK3sVersion(
  requested: string,
  settings: NetworkSettings,
  signal?: AbortSignal,
): Promise<string> {
  const known =
    [requested, `${requested}+k3s1`].find((version) => FULL_VERSION.test(version)) ??
    [PINNED.k3s, PINNED.k3sOnCgroupV1].find((version) => version.startsWith(`${requested}.`));
  if (known) return known;
  const url = mirrored(`${CHANNELS}/${requested}`, settings);
  const ask = (): Promise<HttpResponse> => httpRequest(url, { follow: false }, settings, signal);
  const { status, headers } = await retried(ask, settings, signal);
  const version = String(headers.location).split('/').at(-1)?.replace(/%2b/i, '+') ?? '';
  if (FULL_VERSION.test(version) && (!requested.startsWith('v') || version.startsWith(`${requested}.`))) return version;
  throw new SlipwayError('k3s-channel-failed', `The k3s channel service named no version for ${requested}.`, {
    evidence: `${url} answered ${status}${headers.location ? `, pointing to ${headers.location}` : ''}`,
    fix: `Give a full version, such as --kubernetes-version ${PINNED.k3s}, or leave it out.`,
  });
}
