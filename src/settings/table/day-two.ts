import { boolean, matching, path, text } from '../parsers.ts';
import type { Setting } from '../setting.ts';

/** None of these is remembered. */
export const DAY_TWO_SETTINGS = {
  agentVersion: {
    help: "The tag of the agent's image: latest, main or main-SHA7",
    parser: matching(/^\w[\w.-]{0,127}$/, "an image's tag, such as latest"),
    flag: 'version',
    short: 'v',
    value: 'tag',
    variables: ['VERSION'],
    otherwise: 'The tag in force',
  },
  agentDigest: { help: "The build of the agent's tag to roll out, which upgrade finds", parser: text, flag: false },
  k3sOnly: { help: 'Upgrade k3s on this host, and nothing that runs on it', parser: boolean, default: false },
  backup: { help: 'Take a backup first', parser: boolean, default: true },
  output: {
    help: 'The file to write',
    parser: path,
    short: 'o',
    value: 'file',
    otherwise: 'A dated name in this folder',
  },
  withVolumes: {
    help: "Include this host's volumes; pods stop while they are copied",
    parser: boolean,
    default: false,
  },
} as const satisfies Record<string, Setting>;
