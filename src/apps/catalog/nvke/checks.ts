import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { bareHost } from '../../../download/proxy.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { type Finding, fail, isWaived, type Level, pass, skip, warn } from '../../../engine/findings.ts';
import { log, logWarning } from '../../../engine/log.ts';
import { which } from '../../../host/exec.ts';
import { findRelease } from '../../../kube/helm/release.ts';
import {
  CLAIMS,
  DEFAULT_CLASS,
  decodeSecret,
  isDefaultClass,
  NODES,
  type Node,
  SECRETS,
  STORAGE_CLASSES,
} from '../../../kube/objects.ts';
import { type CheckContext, isOffline } from '../../framework/app.ts';
import { yamlFile } from '../../framework/inputs.ts';
import { programFinding } from '../../framework/parts/check.ts';
import { clusterApiFinding } from './cluster-api.ts';
import { withDeployCommand } from './deploy.ts';
import {
  CHECK_SCRIPT,
  DEPLOY_SCRIPT,
  imagesToStage,
  internalAddress,
  type NvkeSite,
  nvkectl,
  readSiteSpec,
  runVendor,
  withSiteFlags,
} from './site.ts';

const CONTROL_PLANE = 'node-role.kubernetes.io/control-plane';

/** Runs Slipway's own checks, which also work in a dry run, and then the vendor's checks. */
export async function siteFindings(site: NvkeSite, context: CheckContext): Promise<Finding[]> {
  const { kube, settings } = context;
  const nodes = await kube.list(NODES);
  const own = [
    ...programFindings(site),
    ...nodeFindings(nodes),
    ...editedValues(site),
    ...(await Promise.all([
      managementFinding(site, context, nodes),
      storageFinding(context),
      clusterApiFinding(kube, site),
      passwordFinding(site, context),
      releaseFinding(site, context),
    ])),
  ];
  if (own.some(({ id, level }) => level === 'fail' && !isWaived(`nvke.${id}`, settings))) return own;
  if (isOffline(settings)) return [...own, skip('site-check', `${CHECK_SCRIPT} needs the internet: pass --online.`)];
  const vendors = await vendorFindings(site, context);
  return [...own, ...vendors, ...(settings.dryRun ? await plannedCommands(site, context) : [])];
}

function programFindings({ stack, values }: NvkeSite): Finding[] {
  const stages = Object.keys(imagesToStage(stack, values)).length > 0;
  const fix = 'Run this on the bootstrap host, or install the missing tool.';
  const others = ['clusterctl', 'curl', 'python3', ...(stages ? ['ssh'] : [])];
  return [programFinding(nvkectl(), fix, 'nvkectl'), ...others.map((program) => programFinding(program, fix))];
}

async function managementFinding(site: NvkeSite, context: CheckContext, nodes: Node[]): Promise<Finding> {
  const { cluster, kube, signal } = context;
  const id = 'management-cluster';
  const fix =
    'NVKE can only be installed on a cluster from `nvkectl bootstrap site`. Pass its kubeconfig with --kubeconfig.';
  if (cluster.capabilities.ours) return fail(id, 'This cluster was created by Slipway, not by nvkectl.', fix);
  if (!which(nvkectl())) return skip(id, 'Without nvkectl the site spec cannot be read.');
  try {
    const { name, address } = await readSiteSpec(site, signal);
    const known = [bareHost(new URL(kube.connection.server).hostname), ...nodes.map(internalAddress)];
    return (address ? known.includes(address) : nodes.length === 1)
      ? pass(id, `This is the management cluster of the site ${name}.`)
      : fail(id, `The site ${name} is at ${address ?? 'one node'}, but this cluster is at ${known[0]}.`, fix);
  } catch (error) {
    if (!(error instanceof SlipwayError)) throw error;
    const message = `nvkectl cannot read the site spec. ${error.evidence ?? ''}`;
    return fail(id, message, 'Pass the file that was used for the bootstrap, with --set sitespec=FILE.');
  }
}

function nodeFindings(nodes: Node[]): Finding[] {
  const kinds = [...new Set(nodes.map(({ metadata }) => metadata.labels?.['kubernetes.io/arch'] ?? 'unlabelled'))];
  const tainted = nodes
    .filter(({ spec }) => spec?.taints?.some(({ key, effect }) => key === CONTROL_PLANE && effect === 'NoSchedule'))
    .map(({ metadata }) => metadata.name);
  return [
    nodes.length % 2 === 1
      ? pass('node-count', `The cluster has ${nodes.length} nodes, an odd number.`)
      : fail(
          'node-count',
          `The cluster has ${nodes.length} nodes, and NVKE needs an odd number.`,
          'Add or remove one node.',
        ),
    kinds.length === 1 && ['amd64', 'arm64'].includes(kinds[0] ?? '')
      ? pass('architecture', `The nodes are ${kinds[0]}.`)
      : fail(
          'architecture',
          `The nodes are ${kinds.join(' and ')}. SPIRE's attestor is checked against the checksum of one architecture.`,
          'Use only amd64 nodes, or only arm64 nodes.',
        ),
    tainted.length === 0
      ? pass('taint', 'No node has the control-plane taint.')
      : fail(
          'taint',
          `The control-plane taint keeps pods off ${tainted.join(', ')}, so clusterctl would time out on cert-manager.`,
          `Run \`kubectl taint nodes ${tainted.join(' ')} ${CONTROL_PLANE}:NoSchedule-\`.`,
        ),
  ];
}

async function storageFinding({ kube }: CheckContext): Promise<Finding> {
  const usual = (await kube.list(STORAGE_CLASSES)).filter(isDefaultClass);
  if (usual.length === 1) return pass('storage', `The default StorageClass is ${usual[0]?.metadata.name}.`);
  return fail(
    'storage',
    `The cluster has ${usual.length || 'no'} default StorageClasses, and the database's PVC of 40 GiB needs exactly one.`,
    `Annotate one class, and no other, with ${DEFAULT_CLASS}=true.`,
  );
}

/**
 * PostgreSQL sets its password only on an empty volume, and the deploy would overwrite the only copy of that password.
 */
async function passwordFinding({ checkout, values }: NvkeSite, { kube, record }: CheckContext): Promise<Finding> {
  const { namespace } = checkout.database;
  const id = 'database-password';
  if ((await kube.list(CLAIMS, { namespace })).length === 0) return pass(id, 'There is no database yet.');
  const stored = decodeSecret(await kube.get(SECRETS, 'nvke-database', namespace))['postgres-password'];
  const original = stored ?? record.inputs.databasePassword;
  if (original === undefined)
    return warn(id, 'A database exists, but the password that it was created with is not recorded.');
  if (original === values.databasePassword)
    return pass(id, "The database's password is the one that it was created with.");
  return fail(
    id,
    'The database password is not the one that the database was created with, so Temporal and the controller would be locked out.',
    stored
      ? `Set the original password. It is in the Secret ${namespace}/nvke-database, under postgres-password.`
      : 'Unset NVKECTL_DATABASE_PASSWORD: Slipway has stored the original password.',
  );
}

async function releaseFinding({ checkout }: NvkeSite, { kube, settings }: CheckContext): Promise<Finding> {
  const installed = await Promise.all(checkout.releases.map((release) => findRelease(kube, release)));
  const foreign = installed.flatMap((each) => (each && !each.scope ? [`${each.namespace}/${each.name}`] : []));
  if (foreign.length === 0 || settings.adopt) return pass('releases', 'There is no conflicting Helm release.');
  return fail(
    'releases',
    `Slipway did not install these Helm releases: ${foreign.join(', ')}.`,
    'Pass --adopt to take them over, with every values file that they were installed with.',
  );
}

function editedValues({ values }: NvkeSite): Finding[] {
  const isEdited = (file: string, remembered: unknown): boolean => {
    try {
      return !isDeepStrictEqual(JSON.parse(JSON.stringify(yamlFile(file))), JSON.parse(JSON.stringify(remembered)));
    } catch {
      // The file is missing or unreadable, so the stored copy is the only one.
      return false;
    }
  };
  return values.valuesFor.flatMap(({ item, file, values: remembered }) => {
    if (!file || !isEdited(file, remembered)) return [];
    const fix = `Pass --set values-for=${item}=${file}.`;
    return warn('values-for', `${file} has changed, but the stored copy is used.`, fix);
  });
}

async function vendorFindings(site: NvkeSite, context: CheckContext): Promise<Finding[]> {
  const lines: string[] = [];
  const listening = { ...context, progress: (line: string) => lines.push(line), warn: logWarning };
  const script = join(site.values.checkout, CHECK_SCRIPT);
  const failure = await withSiteFlags(site, context, (flags) =>
    runVendor(site, [script, ...flags], listening).then(
      () => undefined,
      (error: unknown) => {
        if (error instanceof SlipwayError && error.code === 'command-failed') return error;
        throw error;
      },
    ),
  );
  const fix = 'Follow the instructions in that line of the site check.';
  const findings = lines.flatMap((line): Finding[] => {
    const [, word, message = ''] = /^(PASS|WARN|SKIP|FAIL)\s+(.*)$/.exec(line) ?? [];
    const level = word?.toLowerCase() as Level | undefined;
    return level ? [{ id: 'site-check', level, message, fix: level === 'fail' ? fix : undefined }] : [];
  });
  const isExplained = !failure || findings.some(({ level }) => level === 'fail');
  return isExplained ? findings : [...findings, fail('site-check', `${CHECK_SCRIPT} failed. ${failure.evidence}`, fix)];
}

/** The kubectl and Helm commands that the deploy script prints in its own dry run. */
async function plannedCommands(site: NvkeSite, context: CheckContext): Promise<Finding[]> {
  const id = 'deploy-command';
  const quiet = { ...context, progress: log, warn: logWarning };
  try {
    const output = await withDeployCommand(site, context, ['--dry-run'], (argv) => runVendor(site, argv, quiet));
    return output.split('\n').flatMap((line) => (line.trim() ? pass(id, line.trim()) : []));
  } catch (error) {
    if (!(error instanceof SlipwayError) || error.code !== 'command-failed') throw error;
    return [warn(id, `${DEPLOY_SCRIPT} --dry-run failed. ${error.evidence}`, 'Fix that error before you install.')];
  }
}
