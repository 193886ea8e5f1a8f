export interface Chart {
  /** An `https://` repository or an `oci://` registry path. Without one, `name` is a local archive or folder. */
  repository?: string;
  name: string;
  /** The newest, when left out. */
  version?: string;
}

export interface ReleaseName {
  name: string;
  namespace: string;
}

export interface Release extends ReleaseName {
  chart: Chart;
  /** Merged in order. They reach Helm on standard input. */
  values: object[];
  scope: 'app' | 'cluster';
  /** Its pods are not waited for, since a later step judges them. */
  noWait?: boolean;
}

/** Helm release labels. The first marks a release as Slipway's; it is also on the CRDs that Slipway made for one. */
export const SCOPE_LABEL = 'slipway/scope';
export const INPUTS_LABEL = 'slipway/inputs';
/** Helm copies labels to later revisions, so this one tells when someone else has upgraded or rolled back. */
export const REVISION_LABEL = 'slipway/revision';
/** On the CRDs that Slipway made for a release. */
export const RELEASE_LABEL = 'slipway/release';
