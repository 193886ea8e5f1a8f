import { secret } from '../../engine/redact.ts';
import { duration, InvalidValue, integer, type Parser, path, text } from '../parsers.ts';
import { filePath, type Setting } from '../setting.ts';

const BACK_END = /^(sftp|rest|s3|b2|azure|gs|swift|rclone):/i;
/** Matches the user name and the password in a URL. */
export const URL_LOGIN = /(:\/\/[^\s/:@]*):([^\s/]+)@/;

/**
 * A repository in restic's syntax. A directory is made absolute, so that it is still correct under sudo and in a timer.
 */
const repositoryAddress: Parser<string> = (value) => {
  const password = URL_LOGIN.exec(value)?.[2];
  if (password) for (const form of [password, unescapeUrl(password)]) secret(form);
  if (BACK_END.test(text(value))) {
    if (!/:\/*[^/]/.test(value)) throw new InvalidValue('must include a server or a bucket');
    if (password && !value.toLowerCase().startsWith('rest:')) {
      throw new InvalidValue(
        'only a rest: address can contain a password. S3 uses AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and SFTP uses an SSH key',
      );
    }
    if (/^rest:/i.test(value) && !URL.canParse(value.slice('rest:'.length))) {
      // A password with a slash in it is the usual reason.
      secret(value);
      throw new InvalidValue('is not a valid address. Set the password in RESTIC_REST_PASSWORD');
    }
    return value.replace(BACK_END, (name) => name.toLowerCase());
  }
  if (/^(?!local:)[^/]*:/.test(value)) {
    throw new InvalidValue(
      'must be a directory or an address such as s3:https://HOST/BUCKET, sftp:USER@HOST:/PATH or rest:https://HOST/',
    );
  }
  return path(value.replace(/^local:/, ''));
};

function unescapeUrl(escaped: string): string {
  try {
    return decodeURIComponent(escaped);
  } catch {
    return escaped;
  }
}

/** restic splits ssh's arguments at spaces and commas, and ssh expands `%` and `$`. */
const pathForSsh: Parser<string> = (value) => {
  if (/[\s,"'\\%$]/.test(path(value))) throw new InvalidValue('must be a path with no space, comma, quote, \\, % or $');
  return path(value);
};

/** systemd validates the calendar expression later, on the host. */
const schedule: Parser<string> = (value) => {
  const words = text(value).replace(/\s+/g, ' ');
  if (/^(off|none|never|no|false)$/i.test(words)) return 'off';
  return /^[a-z]+ly$/i.test(words) ? words.toLowerCase() : words;
};

/** None of these is remembered. */
export const REPOSITORY_SETTINGS = {
  repository: {
    help: 'A restic repository: a directory, s3:https://HOST/BUCKET, sftp:USER@HOST:/PATH or any other restic backend',
    parser: repositoryAddress,
    value: 'url',
    variables: ['RESTIC_REPOSITORY'],
  },
  passwordFile: {
    ...filePath("A file that contains the repository's password"),
    variables: ['RESTIC_PASSWORD_FILE'],
    otherwise: 'The password is in `RESTIC_PASSWORD`',
  },
  sftpKey: {
    ...filePath('The private SSH key for an sftp: repository, with no passphrase'),
    parser: pathForSsh,
    otherwise: "root's SSH key",
  },
  sftpKnownHosts: {
    ...filePath("A known_hosts file with the SFTP server's host key"),
    parser: pathForSsh,
    otherwise: "root's known_hosts",
  },
} as const satisfies Record<string, Setting>;

/** None of these is remembered. */
export const BACKUP_SETTINGS = {
  schedule: {
    help: "Back up from a systemd timer instead of now: daily, hourly, a calendar expression such as 'Sun 02:00', or off",
    parser: schedule,
    value: 'when',
  },
  keep: {
    help: "Keep this many of this node's snapshots in the repository, and delete the older ones",
    parser: integer(1, 100_000),
    value: 'count',
    otherwise: 'All',
  },
  maxFreeze: {
    help: 'The longest time for which pods may be frozen',
    parser: duration,
    value: 'time',
    otherwise: '20s for a repository, no limit for an archive',
  },
} as const satisfies Record<string, Setting>;
