export {
  type AppPart,
  type AppStep,
  defineApp,
  isOffline,
  type Purpose,
} from './app.ts';
export { badInput, type Inputs, type ValuesOf } from './inputs.ts';
export { chartAt, chartLocation, gitRef, lines, location, word, yamlFile } from './parsers.ts';
export { apply, kustomize } from './parts/apply.ts';
export { check, checkClusterAdmin, checkProgram, hasCrd } from './parts/check.ts';
export { exec } from './parts/exec.ts';
export { helm } from './parts/helm.ts';
export { http, jsonOf } from './parts/http.ts';
export { patch } from './parts/patch.ts';
export {
  currentCondition,
  hasCondition,
  hasField,
  hasRolledOut,
  lastErrorIn,
  livePods,
  logsOf,
  type NotReady,
  wait,
  waitForLog,
} from './parts/wait.ts';
