export { fetchChart } from './chart.ts';
export { driftOf } from './drift.ts';
export { releaseStep } from './install.ts';
export { renderChart } from './render.ts';
export { findRelease, manifestOf, valuesOf } from './store.ts';
