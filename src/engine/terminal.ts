// A child process that prompts the user, such as a credential plugin, gets exclusive use of the terminal.
let borrowers = 0;
let lentAt = 0;
let lentBeforeMs = 0;
let clear: (() => void) | undefined;

/** `erase` removes the spinner lines from the screen. */
export function whenTerminalIsLent(erase: () => void): void {
  clear = erase;
}

export function isTerminalLent(): boolean {
  return borrowers > 0;
}

export async function lendTerminal<T>(work: () => Promise<T>): Promise<T> {
  if (borrowers++ === 0) lentAt = performance.now();
  clear?.();
  try {
    return await work();
  } finally {
    if (--borrowers === 0) lentBeforeMs += performance.now() - lentAt;
  }
}

const lentMs = (): number => lentBeforeMs + (isTerminalLent() ? performance.now() - lentAt : 0);

/** The time since this process started, without the time in which it waited for the user. */
export const workingMs = (): number => performance.now() - lentMs();

/** As `setTimeout`, but the time in which the user answers a child does not count. Returns a cancel function. */
export function afterWorkingFor(ms: number, expire: () => void): () => void {
  let timer: NodeJS.Timeout;
  const wait = (left: number): void => {
    const before = lentMs();
    timer = setTimeout(() => (lentMs() > before ? wait(lentMs() - before) : expire()), left);
  };
  wait(ms);
  return () => clearTimeout(timer);
}
