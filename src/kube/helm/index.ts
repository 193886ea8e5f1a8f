export { chartAddress, fetchChart } from './chart.ts';
export { driftOf } from './drift.ts';
export { releaseStep } from './install.ts';
export { type Chart, mergeValues, RELEASE_LABEL, type Release, type ReleaseName, SCOPE_LABEL } from './release.ts';
export { removeReleaseStep } from './remove.ts';
export { renderChart } from './render.ts';
export { findRelease, type InstalledRelease, listReleases, manifestOf, recordOf, valuesOf } from './store.ts';
