import { warn } from '../../../engine/findings.ts';
import { suggest } from '../../../settings/input.ts';
import { defineApp } from '../../framework/app.ts';
import { badInput } from '../../framework/inputs.ts';
import { check, checkClusterAdmin } from '../../framework/parts/check.ts';
import { notRenderable } from '../../render/gitops.ts';
import { admitNetworks, NODE_PORT, probeApi, registerSite, verifyProviders } from './api.ts';
import { siteFindings } from './checks.ts';
import { installClusterApi, patchClusterApi, workloadClusterFinding } from './cluster-api.ts';
import { deploy } from './deploy.ts';
import { INPUTS, type ItemValues } from './inputs.ts';
import { type NvkeSite, siteOf } from './site.ts';
import { stageImages } from './staging.ts';

export const NVKE = defineApp({
  name: 'nvke',
  summary: "NVIDIA's NVKE management plane, on a cluster that nvkectl formed",
  inputs: INPUTS,

  requires(_, purpose) {
    if (purpose === 'install') return [];
    // Before any input is asked for in vain.
    throw notRenderable(
      "nvke is installed by the vendor's scripts, so it can be neither rendered nor bundled.",
      'Run `slipway app install nvke` on the host of the bootstrap.',
    );
  },

  validate(values, before) {
    if (values.admit.length === 0) throw badInput('admit names no network, and an empty rule would admit everyone.');
    if (!values.spireCaCert !== !values.spireCaKey) throw badInput('spire-ca-cert and spire-ca-key go together.');
    if (values.release && values.images) {
      throw badInput('A release brings its own images.', 'Forget one of the two: --set images= or --set release=.');
    }
    checkValuesFiles(siteOf(values), before.valuesFor ?? []);
  },

  parts(values) {
    const site = siteOf(values);
    return [
      checkClusterAdmin,
      check((context) => siteFindings(site, context)),
      ...stageImages(site),
      ...installClusterApi(site),
      deploy(site),
      patchClusterApi(site),
      admitNetworks(site),
      ...probeApi(site),
      registerSite(site),
      verifyProviders(),
    ];
  },

  beforeRemoval: () => [
    check(async ({ kube }) => [
      await workloadClusterFinding(kube),
      warn('stays', "Cluster API with its objects, CAPNICo, SPIRE and the site's Secrets always stay."),
    ]),
  ],

  nextSteps: () => [
    `The API is plain HTTP with no login, and a NodePort can hide who calls: also filter port ${NODE_PORT} at the edge.`,
    'Next, register node images and configure the NICo provider. CONFIGURED only proves that its Secret exists.',
  ],
});

/** The vendor's script silently drops the settings of a file that a later run leaves out. */
function checkValuesFiles({ values: { valuesFor }, checkout }: NvkeSite, before: ItemValues[]): void {
  const items = checkout.releases.map(({ item }) => item);
  const unknown = valuesFor.find(({ item, file }) => file && !items.includes(item));
  if (unknown) {
    const message = `values-for names ${unknown.item}, which is no Helm item.${suggest(unknown.item, items)}`;
    throw badInput(message, `Name one of ${items.join(', ')}.`);
  }
  const dropped = before.find(({ item, file }) => file && !valuesFor.some((each) => each.item === item));
  if (!dropped) return;
  throw badInput(
    `The last run gave ${dropped.file} to ${dropped.item}, and leaving it out now would turn its settings off.`,
    `Also give --set values-for=${dropped.item}=FILE, or --set values-for=${dropped.item}=none to drop it.`,
  );
}
