// registries.yaml, turned into containerd's hosts.toml files and credentials.
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { parse } from 'yaml';
import { readIfThere, save } from './files.ts';

const quote = JSON.stringify;

function tlsLines({ tls = {} } = {}) {
  return [
    tls.ca_file && `ca = [${quote(tls.ca_file)}]`,
    tls.cert_file && `client = [[${quote(tls.cert_file)}, ${quote(tls.key_file)}]]`,
    tls.insecure_skip_verify && 'skip_verify = true',
  ].filter(Boolean);
}

function hostsToml(registry, mirror, configs, withUpstream) {
  const settingsOf = (host) => tlsLines(configs[host] ?? configs['*']);
  const endpoints = (mirror?.endpoint ?? []).map((url) => new URL(url.includes('://') ? url : `https://${url}`));
  const lines = settingsOf(registry);
  if (!withUpstream && endpoints.length) {
    const last = endpoints.at(-1);
    lines.splice(0, lines.length, `server = ${quote(last.origin)}`, ...settingsOf(last.host));
  }
  for (const { origin, host, pathname } of endpoints) {
    lines.push(`[host.${quote(origin + (pathname === '/' ? '/v2' : pathname))}]`, 'capabilities = ["pull", "resolve"]');
    lines.push('override_path = true', ...settingsOf(host));
  }
  // containerd 1.7 ignores a file with no host table.
  return `${[...lines, ...(endpoints.length ? [] : ['[host]'])].join('\n')}\n`;
}

/** Fills `directory`, and returns the part of containerd's own configuration that contains credentials. */
export function configureRegistries({ flags }, directory) {
  const content = parse(readIfThere(flags['private-registry'] ?? '/etc/rancher/k3s/registries.yaml') ?? '');
  const [mirrors, configs] = [content?.mirrors ?? {}, content?.configs ?? {}];
  // The directory is regenerated, but a hosts.toml that the stand-in did not write is kept.
  for (const name of JSON.parse(readIfThere(join(directory, '.generated')) ?? '[]')) {
    rmSync(join(directory, name), { recursive: true, force: true });
  }
  const registries = [...new Set([...Object.keys(mirrors), ...Object.keys(configs)])];
  const directoryOf = (registry) => (registry === '*' ? '_default' : registry);
  for (const registry of registries) {
    const toml = hostsToml(
      registry,
      mirrors[registry] ?? mirrors['*'],
      configs,
      !flags['disable-default-registry-endpoint'],
    );
    save(join(directory, directoryOf(registry), 'hosts.toml'), toml);
  }
  save(join(directory, '.generated'), quote(registries.map(directoryOf)));
  return Object.entries(configs)
    .filter(([, settings]) => settings?.auth)
    .flatMap(([host, { auth }]) => [
      `[plugins."io.containerd.grpc.v1.cri".registry.configs.${quote(host)}.auth]`,
      ...['username', 'password', 'auth'].filter((key) => auth[key]).map((key) => `${key} = ${quote(`${auth[key]}`)}`),
    ])
    .join('\n');
}
