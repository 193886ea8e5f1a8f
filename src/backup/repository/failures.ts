// Converts restic's exit code and error output to a SlipwayError.

import { SlipwayError } from '../../engine/errors.ts';
import { commandLine } from '../../host/exec.ts';
import { cacheDirectory } from '../../host/paths.ts';

const EXIT_CODES = { missing: 10, locked: 11, wrongPassword: 12 };

const NO_BUCKET = /specified bucket does not exist|NoSuchBucket/i;
const BAD_BUCKET = /bucket name (cannot|contains|not found)/i;
const FULL =
  /no space left|quota.?exceeded|exceed.* quota|insufficient storage|minimum free|storage.?full|cap.?exceeded|no free volumes|no writable volumes/i;
const DENIED =
  /access.?denied|forbidden|unauthorized|signature|access key|no credentials|permission denied|read-only file system|host key verification/i;
const BAD_LOCK = /invalid lock file|restic\.LoadLock|Load\(<lock\/.*(invalid data|ciphertext)/;
const DAMAGED =
  /ciphertext verification failed|not found in (index|repo)|invalid data|damaged|file is too short|zero size|already contains|Load\(<(data|index)\/.*(no such file|not exist)/i;
const UNREACHABLE =
  /dial tcp|no such host|connection (refused|reset|closed|lost)|timeout|timed out|x509|tls:|sftp session|unreachable|no route|returned error|unable to open/i;

/** Whether the error is permanent, so that restic's retries, which last 15 minutes, cannot succeed. */
export const isPermanentError = (line: string): boolean =>
  [NO_BUCKET, BAD_BUCKET, FULL, DENIED].some((shape) => shape.test(line));

export interface ResticFailure {
  /** The path of restic, which may not be on the user's PATH. */
  program: string;
  address: string;
  /** restic's command, such as `backup`. */
  command: string;
  /** Undefined if Slipway stopped restic. */
  code?: number;
  /** Its standard error. */
  said: string[];
}

export function resticError({ program, address, command, code, said }: ResticFailure): SlipwayError {
  // The address is removed before matching, because it may contain any word.
  const text = said.join('\n').replaceAll(address, '');
  const evidence = [
    ...new Set(said.filter((line) => !/^(\s|goroutine |github\.|golang\.|created by|signal )/.test(line))),
  ]
    .slice(-4)
    .join('\n');
  const details = (fix: string) => ({ fix, evidence: evidence || undefined });
  const repository = `The repository ${address}`;

  if (code === EXIT_CODES.missing || NO_BUCKET.test(text)) {
    const fix =
      'Check the address, and that its disk is mounted. `slipway backup --repository URL` creates a new repository.';
    return new SlipwayError('repository-missing', `There is no repository at ${address}.`, details(fix));
  }
  if (code === EXIT_CODES.wrongPassword) {
    const fix =
      'Use the password that the repository was created with. A password file takes precedence over RESTIC_PASSWORD.';
    return new SlipwayError('repository-wrong-password', `The password for ${address} is wrong.`, details(fix));
  }
  if (code === EXIT_CODES.locked || BAD_LOCK.test(text)) {
    const fix =
      'Wait for that run to finish. A stale lock is removed when it is 30 minutes old. If nothing uses the repository, `restic unlock --remove-all` removes it now.';
    return new SlipwayError('repository-locked', `${repository} is locked by another run of restic.`, details(fix));
  }
  if (FULL.test(text)) {
    if (['restore', 'dump'].includes(command) || text.includes(cacheDirectory())) {
      const fix = 'Free some space, then run the same command.';
      return new SlipwayError('disk-full', "This host's disk filled up while restic ran.", details(fix));
    }
    const restic = commandLine([program, '-r', address]);
    const fix = `Add space to the repository, then run the same command. --keep cannot free space now, because it deletes snapshots only after a new backup is saved. To delete a snapshot that \`slipway backup list\` shows, run \`${restic} forget ID\` and then \`${restic} prune --max-repack-size 0\`, as root and with the repository's credentials. These commands need a few MB of free space.`;
    return new SlipwayError('repository-full', `${repository} is full. Its snapshots are not damaged.`, details(fix));
  }
  if (DENIED.test(text)) {
    const fix = address.startsWith('sftp:')
      ? "restic runs as root, with root's SSH key and known_hosts. Make `sudo ssh USER@HOST` work without a prompt, or pass --sftp-key and --sftp-known-hosts. Check that this user may write to the path."
      : 'Check its credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and that they may read, write and delete.';
    return new SlipwayError('repository-denied', `${repository} refused access.`, details(fix));
  }
  if (DAMAGED.test(text)) {
    const fix =
      'Run `restic check --read-data` on the repository, and follow its advice. Another snapshot may be undamaged.';
    return new SlipwayError('repository-damaged', `${repository} has missing or damaged data.`, details(fix));
  }
  if (code === undefined || UNREACHABLE.test(text) || BAD_BUCKET.test(text)) {
    const form = address.startsWith('s3:')
      ? ' The format is s3:https://HOST/BUCKET, and on AWS the host is s3.amazonaws.com.'
      : '';
    const fix = `Check the address, and that its server is up.${form}${/x509/.test(text) ? ' For a private CA, pass --ca-file.' : ''}`;
    return new SlipwayError('repository-unreachable', `${repository} cannot be reached.`, details(fix));
  }
  const fix = 'Fix the error that restic reported, then run the same command.';
  return new SlipwayError('restic-failed', `\`restic ${command}\` failed with exit code ${code}.`, details(fix));
}
