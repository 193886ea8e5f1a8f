// The ClusterIssuer that lets an Ingress get a TLS certificate with one annotation.

import { readCaFile } from '../download/trust.ts';
import { withTimeout } from '../engine/async.ts';
import { type Finding, fail, pass, warn } from '../engine/findings.ts';
import { combine, doneIf, type Removal, type Step } from '../engine/plan.ts';
import { valueAt } from '../engine/values.ts';
import { applyAll, isCurrent, removeAll } from '../kube/apply.ts';
import { type Kube, unlessForbidden } from '../kube/client.ts';
import type { Capabilities, Cluster } from '../kube/cluster.ts';
import {
  CERTIFICATES,
  type Condition,
  condition,
  describe,
  INGRESS_CLASSES,
  INGRESSES,
  isOurs,
  type KubeObject,
  named,
  OURS,
  type Resource,
} from '../kube/objects.ts';
import { describeSome } from '../kube/prune.ts';
import { waitForObject } from '../kube/watch.ts';
import { isUnset, type Overrides } from '../settings/resolve.ts';
import { LETS_ENCRYPT } from '../settings/table/alerts.ts';
import type { Settings } from '../settings/table.ts';
import { findExistingInstall, isAskedFor } from './addon.ts';
import { CERT_MANAGER, TRAEFIK } from './essentials.ts';

const CLUSTER_ISSUERS: Resource = { apiVersion: CERTIFICATES.apiVersion, kind: 'ClusterIssuer' };
const ISSUER_NAME = 'letsencrypt';
const ISSUER = named(CLUSTER_ISSUERS, ISSUER_NAME);
const ISSUER_ANNOTATION = 'cert-manager.io/cluster-issuer';
const DEFAULT_INGRESS_CLASS = 'ingressclass.kubernetes.io/is-default-class';
const FINDING = 'https.issuer';
/**
 * Registering an account takes a few seconds. The wait is short, since an install must not depend on the ACME server.
 */
const REGISTER_WITHIN_MS = 10_000;

interface IssuerSpec {
  server?: string;
  caBundle?: string;
  solvers?: { http01?: { ingress?: { ingressClassName?: string } } }[];
}

const acmeOf = (issuer: KubeObject | undefined): IssuerSpec => valueAt(issuer, 'spec', 'acme') ?? {};
const classOf = (issuer: KubeObject | undefined): string | undefined =>
  acmeOf(issuer).solvers?.[0]?.http01?.ingress?.ingressClassName;

function issuerObject(settings: Settings, ingressClassName: string, live?: KubeObject): KubeObject {
  const { acmeEmail: email, acmeServer: server = LETS_ENCRYPT.production, caFile } = settings;
  const inForce = acmeOf(live).server === server && !isUnset(settings, 'caFile') ? acmeOf(live).caBundle : undefined;
  // `caBundle` replaces the public CAs, and Let's Encrypt needs those.
  const isPublic = new URL(server).hostname.endsWith('.letsencrypt.org');
  const acme = {
    email,
    server,
    caBundle: isPublic ? undefined : caFile ? btoa(readCaFile(caFile)) : inForce,
    privateKeySecretRef: { name: 'slipway-acme-account' },
    solvers: [{ http01: { ingress: { ingressClassName } } }],
  };
  return { ...ISSUER, metadata: { name: ISSUER_NAME, labels: OURS }, spec: { acme } };
}

/** Chooses the default class, then the one in use, then the first. k3s and the agent install their Traefik later. */
async function chooseClass(kube: Kube | undefined, settings: Settings, capabilities: Capabilities, inUse?: string) {
  const classes = (await kube?.list(INGRESS_CLASSES)) ?? [];
  const chosen =
    classes.find(({ metadata }) => metadata.annotations?.[DEFAULT_INGRESS_CLASS] === 'true') ??
    classes.find(({ metadata }) => metadata.name === inUse) ??
    classes[0];
  return chosen?.metadata.name ?? (isAskedFor(TRAEFIK, settings, capabilities) ? TRAEFIK.name : undefined);
}

/**
 * Returns the ingress class for ACME challenges, or why Slipway cannot create the issuer. `kube` is undefined while the
 * cluster is not running.
 */
async function examineIssuer(
  kube: Kube | undefined,
  settings: Settings,
  capabilities: Capabilities,
): Promise<{ live?: KubeObject; ingressClass: string } | { obstacle: string; fix: string }> {
  const live = await kube?.read(ISSUER);
  if (live && !isOurs(live)) {
    const fix = 'Use the existing issuer and pass --unset acme-email, or delete it and run `slipway install`.';
    return { obstacle: `the ${describe(live)} was not created by Slipway and is not changed`, fix };
  }
  const hasCertManager =
    isAskedFor(CERT_MANAGER, settings, capabilities) ||
    (kube && (await findExistingInstall(kube, CERT_MANAGER, settings)));
  if (!hasCertManager) return { obstacle: 'cert-manager is off', fix: 'Run `slipway install --cert-manager`.' };
  const ingressClass = await chooseClass(kube, settings, capabilities, classOf(live));
  if (ingressClass) return { live, ingressClass };
  const fix = 'Run `slipway install --ingress`, or install your own controller and run `slipway install`.';
  return { obstacle: 'the cluster has no ingress controller to serve the ACME challenges', fix };
}

const noEffect = ({ obstacle, fix }: { obstacle: string; fix: string }): Finding =>
  warn(FINDING, `--acme-email has no effect, since ${obstacle}.`, fix);

/** The step must run after the steps that install cert-manager and Traefik. */
export async function planIssuer(
  cluster: Cluster,
  kube: Kube | undefined,
  settings: Settings,
  previous: Overrides,
): Promise<{ findings: Finding[]; step?: Step }> {
  if (!settings.acmeEmail) {
    const message = '--acme-server has no effect without --acme-email.';
    const isDropped = !!previous.acmeEmail || (!!kube && isUnset(settings, 'acmeEmail'));
    if (isDropped && (!kube || (await ownIssuer(kube)))) return { findings: [], step: removeIssuerStep(cluster) };
    return {
      findings: settings.acmeServer === previous.acmeServer || !settings.acmeServer ? [] : [warn(FINDING, message)],
    };
  }
  const found = await examineIssuer(kube, settings, cluster.capabilities);
  return { findings: 'obstacle' in found ? [noEffect(found)] : [], step: issuerStep(cluster, settings) };
}

function issuerStep(cluster: Cluster, settings: Settings): Step {
  return {
    id: 'https.issuer',
    title: `Create the ClusterIssuer ${ISSUER_NAME}`,
    async inspect({ signal }) {
      const kube = await cluster.kube(signal);
      const found = await examineIssuer(kube, settings, cluster.capabilities);
      if ('obstacle' in found) return { skip: found.obstacle };
      return doneIf(await isCurrent(kube, issuerObject(settings, found.ingressClass, found.live), found.live));
    },
    async apply({ signal, progress, warn }) {
      const kube = await cluster.kube(signal);
      const found = await examineIssuer(kube, settings, cluster.capabilities);
      if ('obstacle' in found) return warn(FINDING, noEffect(found).message);
      await applyAll(kube, [issuerObject(settings, found.ingressClass, found.live)]);
      progress('Waiting for cert-manager to register the ACME account');
      const deadline = withTimeout(REGISTER_WITHIN_MS, signal);
      await waitForObject(kube.until(deadline), CLUSTER_ISSUERS, ISSUER.metadata, (live) => !!readiness(live)).catch(
        (error) => (deadline.aborted && !signal.aborted ? undefined : Promise.reject(error)),
      );
      const { level, message, fix } = issuerFinding(await kube.read(ISSUER));
      if (level === 'fail') warn(FINDING, `${message} ${fix}`);
    },
  };
}

/** Returns the Ready condition, if cert-manager has set it for the current generation of the issuer. */
function readiness(live: KubeObject | undefined): Condition | undefined {
  const ready: (Condition & { observedGeneration?: number }) | undefined = condition(live, 'Ready');
  return (ready?.observedGeneration ?? Number.POSITIVE_INFINITY) >= (live?.metadata.generation ?? 0)
    ? ready
    : undefined;
}

function issuerFinding(live: KubeObject | undefined): Finding {
  const name = `The ClusterIssuer ${ISSUER_NAME}`;
  if (!live) return fail(FINDING, `${name} is missing.`, 'Run `slipway install`.');
  const ready = readiness(live);
  if (ready?.status === 'True') return pass(FINDING, `${name} is ready, with an account at ${acmeOf(live).server}.`);
  if (ready?.status !== 'False') {
    const fix = 'Run `slipway status` in a minute. If the issuer is still not ready, read the log of cert-manager.';
    return warn(FINDING, `${name} is not ready yet: cert-manager has not registered its account.`, fix);
  }
  const fix = 'Check --acme-email and --acme-server, and that pods can reach that server.';
  return fail(FINDING, `${name} is not ready: ${(ready.message ?? ready.reason)?.replace(/\.?\s*$/, '')}.`, fix);
}

export async function issuerFindings(kube: Kube, capabilities: Capabilities, settings: Settings): Promise<Finding[]> {
  if (!settings.acmeEmail) return [];
  const found = await examineIssuer(kube, settings, capabilities);
  if ('obstacle' in found) return [noEffect(found)];
  const inUse = classOf(found.live);
  if (!found.live || inUse === found.ingressClass) return [issuerFinding(found.live)];
  const message = `The ClusterIssuer ${ISSUER_NAME} serves ACME challenges through the ingress class ${inUse}, but the cluster now uses ${found.ingressClass}.`;
  return [issuerFinding(found.live), warn('https.ingress-class', message, 'Run `slipway install`.')];
}

export async function issuerSummary(kube: Kube, capabilities: Capabilities, settings: Settings): Promise<string[]> {
  if (!settings.acmeEmail) return [];
  const found = await examineIssuer(kube, settings, capabilities);
  if ('obstacle' in found) return [`HTTPS is not set up, since ${found.obstacle}.`];
  return [
    issuerFinding(found.live).message,
    `For HTTPS, add a tls section and this annotation to an Ingress of class ${found.ingressClass}:\n  ${ISSUER_ANNOTATION}: ${ISSUER_NAME}`,
  ];
}

async function ownIssuer(kube: Kube): Promise<KubeObject | undefined> {
  const live = await unlessForbidden(kube.read(ISSUER));
  return live && isOurs(live) ? live : undefined;
}

async function usersOfIssuer(kube: Kube): Promise<KubeObject[]> {
  const [ingresses, certificates] = await Promise.all([kube.list(INGRESSES), kube.list(CERTIFICATES)]);
  const refers = (certificate: KubeObject): boolean => {
    const { kind, name } = (valueAt(certificate, 'spec', 'issuerRef') ?? {}) as Record<string, string>;
    return kind === ISSUER.kind && name === ISSUER_NAME;
  };
  return [
    ...ingresses.filter(({ metadata }) => metadata.annotations?.[ISSUER_ANNOTATION] === ISSUER_NAME),
    ...certificates.filter(refers),
  ];
}

function removeIssuerStep(cluster: Cluster): Step {
  return {
    id: 'https.remove-issuer',
    title: `Remove the ClusterIssuer ${ISSUER_NAME}`,
    inspect: async ({ signal }) => doneIf(!(await ownIssuer(await cluster.kube(signal)))),
    async apply({ signal, warn }) {
      const kube = await cluster.kube(signal);
      const users = await usersOfIssuer(kube);
      await removeAll(kube, [ISSUER]);
      if (users.length > 0) warn(FINDING, `The certificates of ${describeSome(users)} will no longer be renewed.`);
    },
  };
}

/** An uninstall leaves the user's own apps running, so the issuer is kept while one of them needs it. */
export async function issuerRemoval(cluster: Cluster, kube: Kube): Promise<Removal> {
  if (!(await ownIssuer(kube))) return combine();
  const users = await usersOfIssuer(kube);
  if (users.length > 0) return combine({ keeps: [`the ${describe(ISSUER)}, in use by ${describeSome(users)}`] });
  return combine({ removes: [`the ${describe(ISSUER)}`], plan: removeIssuerStep(cluster) });
}
