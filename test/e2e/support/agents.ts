import { expect } from 'vitest';
import { PINNED } from '../../../src/download/versions.ts';
import { pushAgentChart } from '../../lab/agent/chart.ts';
import { type Host, type Lab, waitFor } from '../../lab/index.ts';
import { slipwayJson } from './slipway.ts';

const FORMS = ['manifest', 'helm', 'docker', 'binary'];

/**
 * Creates a host for each runtime of the agent, and installs it with `command`. The host and its cluster are named
 * after the runtime.
 */
export async function hostOfEachForm(lab: Lab, command?: (host: Host) => Promise<string[]>) {
  const hosts = await Promise.all(FORMS.map((form) => lab.host(form, { docker: form === 'docker' })));
  await pushAgentChart(hosts[1], PINNED.agent.slice(1));
  const install = async (host: Host) => {
    const words = (await command?.(host)) ?? [host.slipwayPath, 'install'];
    await host.must([...words, '--agent-via', host.name, '--cluster-name', host.name], { env: lab.settings });
  };
  await Promise.all(hosts.map(install));
  return hosts;
}

/** Waits until an agent of each runtime is connected, and returns the IDs that must never change. */
export async function identities(lab: Lab) {
  const connected = await waitFor(async () => {
    const all = await lab.pipeops.connected();
    return all.length === FORMS.length && FORMS.every((form) => all.some(({ name }) => name === form)) && all;
  });
  // Outside a cluster the agent stores no cluster ID.
  const lasting = ({ name, agent_id, cluster_id }) => (FORMS.indexOf(name) < 2 ? [agent_id, cluster_id] : [agent_id]);
  return Object.fromEntries(connected.map((each) => [each.name, lasting(each)]));
}

export async function statusFinding(host: Host, id: string) {
  return (await slipwayJson(host, ['status'])).findings?.find((each) => each.id === id);
}

/** Waits until `status` reports this level and message for the agent on each host. */
export async function expectStatus(hosts: Host[], level: string, message: RegExp) {
  const says = async (host: Host) => {
    expect(await statusFinding(host, 'agent'), host.name).toMatchObject({
      level,
      message: expect.stringMatching(message),
    });
    return true;
  };
  await Promise.all(hosts.map((host) => waitFor(() => says(host), { what: `${host.name} to say ${message}` })));
}
