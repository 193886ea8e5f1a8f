export { labUnavailable } from './availability.ts';
export { versions } from './build/tools.ts';
export type { Host, RunOptions } from './host/host.ts';
export type { HostProcess } from './host/process.ts';
export type { HostOptions } from './host/spec.ts';
export { attachLab, type Lab, startLab } from './lab.ts';
export { quote, type Result } from './process.ts';
export { fullRun, useLab } from './use-lab.ts';
export { waitFor } from './wait.ts';
