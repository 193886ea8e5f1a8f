// The life of a server, as it reads on a terminal of 80 columns.

import { stripVTControlCharacters } from 'node:util';
import { describe, expect } from 'vitest';
import { fullRun, type Host, useLab } from '../lab/index.ts';
import { K3S_VERSIONS } from '../lab/k3s/launcher.ts';
import { useSteps } from './support/steps.ts';

const [NEW, OLD] = K3S_VERSIONS;
/** Slipway erases its spinner lines by moving up over them. */
const ERASE = new RegExp(`\r?${'\x1b'}\\[(\\d+)A${'\x1b'}\\[J`);
const RAW_LOG_LINE = /[EIW]\d{4} \d\d:|level=\w+|\[INFO\]/;

/** The rows that stay on the screen. A line that is too wide takes several rows, as it does on a terminal. */
function rowsOf(output: string): string[] {
  const rows: string[] = [];
  for (const [index, part] of output.split(ERASE).entries()) {
    if (index % 2 === 1) rows.splice(-Number(part));
    else {
      const lines = stripVTControlCharacters(part).split('\n').slice(0, -1);
      for (const line of lines)
        rows.push(
          ...(line
            .replace(/\r+$/, '')
            .split('\r')
            .at(-1)
            .match(/.{1,80}/g) ?? ['']),
        );
    }
  }
  return rows;
}

describe.runIf(fullRun)('at 80 columns', () => {
  let host: Host;
  const lab = useLab(async (lab) => {
    host = await lab.host('web');
  });
  const test = useSteps();

  /** Checks what holds for every command, and returns the screen. */
  async function screenOf(command: string, exitCode = 0, user = 'dev') {
    const env = { ...lab.settings, K3S_VERSION: undefined };
    const { code, stdout: output } = await host.run(`stty cols 80; ${command}`, { user, env, tty: true });
    const screen = rowsOf(output).join('\n');
    expect(code, screen).toBe(exitCode);
    // The token of the join command is one word of more than 80 characters.
    const tooWide = stripVTControlCharacters(output)
      .split(/[\r\n]/)
      .filter((line) => line.length > 80 && !line.includes('K3S_TOKEN='));
    expect.soft(tooWide).toEqual([]);
    expect.soft(screen).not.toMatch(/[⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏]/);
    if (exitCode === 0) expect.soft(output).not.toMatch(RAW_LOG_LINE);
    return screen;
  }
  const install = (flags: string) =>
    `curl -fsSL $SLIPWAY_RELEASE_URL/install.sh | bash -s -- --yes --cluster-type k3s --no-agent ${flags}`;

  test.step('a user who gets no slipway on their PATH is told how to add it', async () => {
    const screen = await screenOf('curl -fsSL $SLIPWAY_RELEASE_URL/install.sh | bash -s -- --version', 0, 'guest');
    expect(screen).toContain('\n  export PATH=/home/guest/.local/bin:"$PATH"');
  });

  test.step('a first install shows its changes and ends with a count, the time and the next commands', async () => {
    const screen = await screenOf(install(`--kubernetes-version ${OLD}`));
    expect
      .soft(screen)
      .toMatch(/^changed Start k3s.*^Finished in [\d.]+ \w+.*: \d+ changes.*^Next:\n.*slipway status/ms);
    expect.soft(screen).not.toContain('export PATH');
    expect.soft(screen).not.toMatch(/^ {2}Agent /m);
  });

  test.step('check ends with its result', async () => {
    expect(await screenOf('sudo -E "$(command -v slipway)" check')).toMatch(/\nNo check failed[^\n]*\.$/);
  });

  test.step('each backup is listed on one line', async () => {
    const inRepository = 'RESTIC_REPOSITORY=/srv/backups RESTIC_PASSWORD=correct-horse slipway';
    await screenOf(`${inRepository} backup --yes`, 0, 'root');
    expect(await screenOf(`${inRepository} backup list`, 0, 'root')).toMatch(
      /^ *ID .* SIZE\n *[0-9a-f]{8} .* web \(this node\) .*B$/m,
    );
  });

  test.step('a rerun shows no step, and status mentions nothing that is not installed', async () => {
    const rerun = await screenOf('slipway install');
    expect.soft(rerun).toMatch(/: no changes\.\n\d+ steps had nothing to do/);
    expect.soft(rerun).not.toMatch(/^(changed|skipped|unchanged) /m);
    expect.soft(rerun + (await screenOf('slipway status'))).not.toMatch(/agent|PipeOps|monitoring|prometheus|loki/i);
  });

  test.step('a plan lists only the changes, and names the restart with its cause', async () => {
    const screen = await screenOf('slipway install --dry-run --public-address web.lab.test');
    expect.soft(screen).toMatch(/^Changed since the last run\n {2}public-address +unset -> web.lab.test$/m);
    expect.soft(/^Plan\n.*?\n\n/ms.exec(screen)?.[0]).toBe(`Plan
  - Configure k3s
  - Restart k3s to apply tls-san
    The Kubernetes API is down while k3s restarts. Pods keep running.
  - Save the settings

`);
  });

  test.step("an upgrade's plan has the backup, the binary and the restart", async () => {
    const screen = await screenOf(`slipway upgrade --dry-run --kubernetes-version ${NEW}`);
    expect
      .soft(screen)
      .toMatch(/- Back up the cluster.*- \w+ (the )?k3s.*- Restart k3s\n +The Kubernetes API is down/s);
    expect.soft(screen).not.toMatch(/Configure k3s|script|Only if needed/);
  });

  test.step('a failure says how far the run got', async () => {
    const screen = await screenOf('PIPEOPS_TOKEN=mistyped-token slipway install --agent --yes', 1);
    expect.soft(screen).toMatch(/^FAILED {2}Wait for the agent.*^Stopped after .*1 failure.*^Error: PipeOps refused/ms);
  });

  test.step('an uninstall ends in the same way', async () => {
    const screen = await screenOf('slipway uninstall --yes --uninstall-cluster');
    expect.soft(screen).toMatch(/^changed Remove k3s.*^Finished in .*^Next:\n {2}slipway install /ms);
  });
});
