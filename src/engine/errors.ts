export interface ErrorDetails {
  /** The next command or action for the user. */
  fix: string;
  /** What was seen: a log line, a status, the end of a command's output. */
  evidence?: string;
  exitCode?: number;
  cause?: unknown;
}

export const EXIT = {
  failed: 1,
  appRemoval: 2,
  clusterRemoval: 3,
  wouldChange: 4,
  usage: 64,
  interrupted: 130,
} as const;

/** The one error that users see. Its `code` is stable, and has an entry in docs/troubleshooting.md. */
export class SlipwayError extends Error {
  readonly fix: string;
  readonly evidence: string | undefined;
  readonly exitCode: number;

  constructor(
    readonly code: string,
    message: string,
    details: ErrorDetails,
  ) {
    super(message, { cause: details.cause });
    this.fix = details.fix;
    this.evidence = details.evidence;
    this.exitCode = details.exitCode ?? EXIT.failed;
  }
}

/** A bad flag, setting or file, found before anything was changed. */
export function usageError(code: string, message: string, fix: string): SlipwayError {
  return new SlipwayError(code, message, { fix, exitCode: EXIT.usage });
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The `code` of a system, network or Slipway error. */
export function codeOf(error: unknown): string | undefined {
  const code = (error as { code?: unknown } | undefined)?.code;
  return typeof code === 'string' ? code : undefined;
}

export function toSlipwayError(error: unknown): SlipwayError {
  if (error instanceof SlipwayError) return error;
  const message = messageOf(error);
  switch (codeOf(error)) {
    case 'ENOSPC':
    case 'EDQUOT':
      return new SlipwayError('disk-full', 'The disk is full.', {
        evidence: message,
        fix: 'Free some space, then run the same command. It continues where it stopped.',
      });
    case 'EACCES':
    case 'EPERM':
    case 'EROFS':
      return new SlipwayError('permission-denied', 'A file could not be read or written.', {
        evidence: message,
        fix: 'Correct its owner or mode, or run as the user who owns it, then run the same command.',
      });
    default:
      return new SlipwayError('internal-error', `Unexpected error: ${message}`, {
        fix: 'Run the same command again. If it fails again, report it with the log file.',
        cause: error,
      });
  }
}

/** What happened and what was seen, as one text. */
export function withEvidence({ message, evidence }: SlipwayError): string {
  return [message, evidence].filter(Boolean).join(' ');
}

/** The end of a refusal's message. It is corrected where an earlier stage of the run did change something. */
export const NOTHING_CHANGED = 'Nothing was changed.';

/** Gives a general failure the exit code that identifies which part of a removal failed. */
export function withExitCode(error: unknown, exitCode: number): SlipwayError {
  const { code, message, evidence, fix, exitCode: own } = toSlipwayError(error);
  const isPlain = own === EXIT.failed && code !== 'already-running';
  return new SlipwayError(code, message, { evidence, fix, exitCode: isPlain ? exitCode : own });
}
