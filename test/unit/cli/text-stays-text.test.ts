import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parse } from 'yaml';
import { AGENT_CONFIG, agentObjects } from '../../../src/agent/manifests.ts';
import { tokenFileText, tokenInFile } from '../../../src/agent/runtimes/binary.ts';
import { hostConfigText } from '../../../src/agent/runtimes/runtime.ts';
import { specOf } from '../../../src/agent/spec.ts';
import { proxyDropIn } from '../../../src/distros/containers/proxy.ts';
import { dropInText } from '../../../src/distros/k3s/config.ts';
import { flagsOf } from '../../../src/distros/k3s/in-force.ts';
import { exec, run } from '../../../src/host/exec.ts';
import { resolveSettings } from '../../../src/settings/resolve.ts';

const awkward = fc.oneof(
  fc.string({ unit: 'grapheme' }),
  fc.array(fc.constantFrom(...'\'"`$(){}\\;&|<>*?~#: -=!%\n', 'no', '0600', '$HOME')).map((parts) => parts.join('')),
);

test('any text reaches a command as exactly one argument', async () => {
  const echoed = async (words: string[]) => {
    expect((await run(['printf', '%s\\0', 'first', ...words])).split('\0').slice(1, -1)).toEqual(words);
  };
  await fc.assert(fc.asyncProperty(fc.array(awkward.filter((word) => !word.includes('\0'))), echoed), {
    seed: 1,
    numRuns: 60,
  });
});

test("any cluster name is one value in the agent's configuration", () => {
  const stored = (clusterName: string) => {
    const objects = agentObjects(specOf({ ...resolveSettings(), clusterName }));
    const { data } = objects.find(({ kind, metadata }) => kind === 'ConfigMap' && metadata.name === AGENT_CONFIG);
    expect(parse(data['config.yaml'], { version: '1.1' }).agent.cluster_name).toBe(clusterName);
  };
  fc.assert(fc.property(awkward, stored), { seed: 1 });
});

test('any name and token are one value each in the configuration of an agent on the host', () => {
  const stored = (clusterName: string, token: string) => {
    const { agent, pipeops } = parse(hostConfigText({ clusterName }, { port: 1, token }), { version: '1.1' });
    expect([agent.cluster_name, pipeops.token]).toEqual([clusterName, token]);
  };
  fc.assert(fc.property(awkward, awkward, stored), { seed: 1 });
});

test("any token is one value in its unit's environment file, and is read back", async () => {
  const stored = async (token: string) => {
    expect(await run(['sh', '-c', `${tokenFileText(token)}printf %s "$PIPEOPS_TOKEN"`])).toBe(token);
    expect(tokenInFile(tokenFileText(token))).toBe(token);
  };
  // A token is one line.
  const tokens = awkward.filter((text) => /^[^\p{Cc}\p{Zl}\p{Zp}]+$/u.test(text));
  await fc.assert(fc.asyncProperty(tokens, stored), { seed: 1, numRuns: 60 });
});

test("the options in a unit that k3s's script wrote are read back", () => {
  const unit = `[Service]\nExecStart=/usr/local/bin/k3s \\\n    server \\\n\t'--disable=traefik' \\\n\t'--disable' \\\n\t'servicelb' \\\n\t'--data-dir' \\\n\t'/srv/a b' \\\n\t'--cluster-init' \\\n\nRestart=--not-a-flag\n`;
  expect(Object.fromEntries(flagsOf(unit))).toEqual({
    disable: ['traefik', 'servicelb'],
    'data-dir': ['/srv/a b'],
    'cluster-init': ['true'],
  });
});

test('a process that ignores SIGTERM is killed with its children', async () => {
  const stop = new AbortController();
  let grandchild = 0;
  const onLine = (line: string) => {
    grandchild = Number(line);
    stop.abort();
  };
  await expect(
    exec(['sh', '-c', 'trap "" TERM; tail -f /dev/null & echo $!; wait'], { signal: stop.signal, onLine }),
  ).rejects.toThrow();
  await expect
    .poll(async () => (await exec(['ps', '-o', 'stat=', '-p', String(grandchild)])).stdout, { timeout: 20_000 })
    .toMatch(/^(Z.*\s*)?$/);
});

test('any proxy address is one value in a unit file, with no specifier in it', () => {
  const stored = (address: string) => {
    const [section, line, ...rest] = proxyDropIn({ HTTPS_PROXY: address }).split('\n');
    expect([section, ...rest]).toEqual(['[Service]', '']);
    expect(line.replaceAll('%%', '')).not.toContain('%');
    expect(JSON.parse(line.replace('Environment=', '').replaceAll('%%', '%'))).toBe(`HTTPS_PROXY=${address}`);
  };
  fc.assert(fc.property(awkward, stored), { seed: 1 });
});

test("any text is one value in k3s's configuration, which is YAML 1.1", () => {
  const stored = (text: string) => {
    const config = { 'data-dir': `/${text}`, 'node-label+': [text] };
    expect(parse(dropInText(config), { version: '1.1' })).toEqual(config);
  };
  // A setting holds no control character.
  fc.assert(
    fc.property(
      awkward.filter((text) => !/\p{Cc}/u.test(text)),
      stored,
    ),
    { seed: 1 },
  );
});
