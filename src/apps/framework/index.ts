export { type Action, type App, type Check, defineApp, type Part, type Prerequisite } from './app.ts';
export { badInput, type Inputs, lines, type ValuesOf, yamlFile } from './inputs.ts';
export { apply, kustomize } from './parts/apply.ts';
export { check, checkClusterAdmin, checkProgram, hasCrd } from './parts/check.ts';
export { exec, runCommand } from './parts/exec.ts';
export { helm } from './parts/helm.ts';
export { http } from './parts/http.ts';
export { patch } from './parts/patch.ts';
export { type Blocker, hasCondition, hasField, hasRolledOut, wait, waitForLog } from './parts/wait.ts';
