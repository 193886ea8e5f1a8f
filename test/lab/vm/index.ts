export { startVm } from './create.ts';
export type { Vm, VmOptions } from './vm.ts';
