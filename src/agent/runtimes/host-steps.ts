import { randomBytes } from 'node:crypto';
import { SlipwayError } from '../../engine/errors.ts';
import { type Activity, doneIf, type Step } from '../../engine/step.ts';
import { pollUntil, withTimeout } from '../../engine/wait.ts';
import { writeAtomically } from '../../host/files.ts';
import { digestOf } from '../../kube/apply.ts';
import { resolveSettings, toRemember } from '../../settings/resolve.ts';
import type { Settings } from '../../settings/table.ts';
import { patience } from '../link.ts';
import { SUPERVISOR_SCRIPT, wantedBusybox } from '../supervisor.ts';
import { AGENT_DEPLOYED, AGENT_VERIFIED, registrationStep, withinTrial } from '../verify-step.ts';
import { type HostAgent, IDENTITY, linkOnHost, stopOnHost, VERIFIED } from './host-agent.ts';
import { CA_FILE, type HostForm, type HostSpec } from './host-form.ts';
import { withOutcome } from './leaving.ts';
import { releaseOf } from './release.ts';

const FALL_BACK_WITHIN_MS = 120_000;

export interface HostPlan {
  form: HostForm;
  agent: HostAgent;
  settings: Settings;
  ca?: string;
  /** Ask again what `latest` is. */
  refresh?: boolean;
  /** Runs once the image or program is at hand, and before the new agent starts. */
  makeWay?: Step;
}

export function hostSpecOf({ receipt }: HostAgent, settings: Settings, ca: string | undefined): HostSpec {
  const { clusterName, apiUrl, agentImage, agentPort, logLevel, token = '' } = settings;
  const noted = receipt.find(IDENTITY.kind, IDENTITY.id)?.details?.agentId as string | undefined;
  const agentId = noted ?? `agent-${randomBytes(8).toString('hex')}`;
  return {
    clusterName,
    apiUrl,
    agentImage,
    agentRelease: releaseOf(settings),
    agentPort,
    logLevel,
    token,
    ca,
    registryMirror: settings.registryMirror,
    busyboxImage: wantedBusybox(settings),
    agentId,
  };
}

/** Where an image came from is no reason for a restart. */
const revisionFor = ({ registryMirror: _, ...spec }: HostSpec): string => digestOf([spec, SUPERVISOR_SCRIPT]);

/** Installs, changes or upgrades the agent on this host. One that was registered is put back if the new one fails. */
export function hostSteps({ form, agent, settings, ca, refresh = false, makeWay }: HostPlan): Step[] {
  const spec = hostSpecOf(agent, settings, ca);
  const revision = revisionFor(spec);
  const [old] = agent.ours;
  const oldSpec = hostSpecOf(agent, resolveSettings({ token: agent.before.token }, agent.before), agent.ca);
  let artifact: string | undefined;
  let oldArtifact: string | undefined;

  const isSound = async (signal: AbortSignal): Promise<boolean> =>
    !refresh &&
    agent.ours.length === 1 &&
    old?.form === form &&
    old.revision === revision &&
    old.running &&
    (old.supervised || !spec.busyboxImage) &&
    // An earlier failure says nothing of now, and the next try may be most of a minute away.
    (await linkOnHost(form, spec, signal)).state !== 'failed';

  const afterFallingBack = async (error: unknown, activity: Activity): Promise<unknown> => {
    if (!old || !oldArtifact || !(error instanceof SlipwayError) || activity.signal.aborted) return error;
    const [signal, kept] = [withTimeout(FALL_BACK_WITHIN_MS, activity.signal), oldArtifact];
    activity.progress('Putting back the settings that worked');
    return withOutcome(error, async () => {
      await stopOnHost(signal);
      await old.form.start(oldSpec, kept, revisionFor(oldSpec), signal);
      await awaitLink(old.form, oldSpec, { ...activity, signal });
    });
  };

  const fetch: Step = {
    id: 'agent.fetch',
    title: form.name === 'docker' ? "Fetch the agent's image" : "Fetch the agent's program",
    inspect: async ({ signal }) => doneIf(await isSound(signal)),
    async apply(context) {
      await form.requireRoom?.(spec, context.signal);
      artifact = await form.fetch(settings, context, refresh);
    },
  };
  const deploy: Step = {
    id: AGENT_DEPLOYED,
    title: `Run the PipeOps agent as ${form.description}`,
    needs: [fetch.id, ...(makeWay ? [makeWay.id] : [])],
    inspect: async () => doneIf(!artifact),
    async apply(context) {
      const { signal, receipt } = context;
      const worked = old && (await linkOnHost(old.form, oldSpec, signal)).state === 'registered';
      if (worked) oldArtifact = await old.form.setAside(signal);
      await receipt.record({ ...IDENTITY, details: { agentId: spec.agentId } });
      if (!worked) await receipt.remember(toRemember(settings, 'host'));
      await stopOnHost(signal);
      await form.start(spec, artifact ?? '', revision, signal).catch(async (error) => {
        throw await afterFallingBack(error, context);
      });
    },
  };
  const verify = registrationStep(settings, {
    inspect: async ({ signal }) => doneIf(!artifact && (await linkOnHost(form, spec, signal)).state === 'registered'),
    async apply(context) {
      const wait = (activity: Activity): Promise<void> => awaitLink(form, spec, activity);
      await (oldArtifact ? withinTrial(settings, context, wait) : wait(context)).catch(async (error) => {
        throw await afterFallingBack(error, context);
      });
      await context.receipt.record({ ...VERIFIED, details: { revision } });
    },
  });
  const remember: Step = {
    id: 'settings.remember',
    title: 'Remember the settings',
    needs: [AGENT_VERIFIED],
    inspect: async ({ receipt }) => doneIf(digestOf(receipt.settings) === digestOf(toRemember(settings, 'host'))),
    apply: ({ receipt }) => receipt.remember(toRemember(settings, 'host')),
  };
  const leave: Step | undefined = makeWay && {
    ...makeWay,
    needs: [fetch.id],
    async apply(context) {
      // The token, the CA and the settings may be nowhere but in what is about to go.
      await context.receipt.remember(toRemember(settings, 'host'));
      await form.storeToken(spec);
      if (ca) await writeAtomically(CA_FILE, ca, { mode: 0o644 });
      await makeWay.apply(context);
    },
  };
  return [fetch, ...(leave ? [leave] : []), deploy, verify, remember];
}

async function awaitLink(form: HostForm, spec: HostSpec, { signal, progress }: Activity): Promise<void> {
  const found = await form.find(signal);
  const isLasting = typeof found === 'object' && found.supervised ? patience() : () => true;
  await pollUntil(async () => {
    const link = await linkOnHost(form, spec, signal);
    if (link.state === 'failed' && isLasting(link)) throw link.error;
    if (link.state !== 'registered') progress(link.state === 'pending' ? link.detail : link.error.message);
    return link.state === 'registered';
  }, signal);
}
