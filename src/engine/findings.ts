export type Level = 'pass' | 'warn' | 'skip' | 'fail';

/** One line of a check. A failure always says how to fix it. */
export interface Finding {
  id: string;
  level: Level;
  message: string;
  fix?: string;
  /** It is about a part that is turned off, so only --verbose and --json show it. */
  off?: true;
}

export const pass = (id: string, message: string): Finding => ({ id, level: 'pass', message });
export const skip = (id: string, message: string): Finding => ({ id, level: 'skip', message });
export const turnedOff = (id: string, message: string): Finding => ({ ...skip(id, message), off: true });
export const warn = (id: string, message: string, fix?: string): Finding => ({ id, level: 'warn', message, fix });
export const fail = (id: string, message: string, fix: string): Finding => ({ id, level: 'fail', message, fix });

/** Whether --skip-check names this check, in upper or lower case. */
export function isWaived(id: string, { skipCheck }: { skipCheck: string[] }): boolean {
  return skipCheck.some((name) => name.toLowerCase() === id);
}
